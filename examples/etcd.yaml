# Three members of etcd, which keep their data and their quorum through a crash and an upgrade.
# `etcd` must be on the server's PATH.
#
#   neap apply --wait examples/etcd.yaml
#   neap exec etcd -- sh -c 'etcdctl --endpoints $NEAP_PEERS_CLIENT put greeting hello'
#   neap restart etcd --wait
kind: Service
name: etcd
instances: 3
stateful: true
ports: {client: http, peer: tcp}
cpu: 0.25
memory: 512Mi
run: [etcd, --config-file, etcd.yaml]
config:
  etcd.yaml: |
    name: {{ instance }}
    data-dir: {{ data }}/etcd
    listen-client-urls: http://{{ bind }}:{{ port.client }}
    listen-peer-urls: http://{{ bind }}:{{ port.peer }}
    advertise-client-urls: http://{{ host }}:{{ port.client }}
    initial-advertise-peer-urls: http://{{ host }}:{{ port.peer }}
    initial-cluster: {{ peers | '{instance}=http://{host}:{peer}' }}
# It passes only with a quorum, so it is no `health` check: restarting would not bring one back.
ready: {http: /health, every: 1s}
upgrade: {steady: 3s}
