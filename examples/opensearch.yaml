# A team's own OpenSearch cluster. Each team applies this same file, and gets one in its queue, under its account.
# OpenSearch refuses to run as root.
#
#   micromamba create -c conda-forge -p /opt/search opensearch && mkdir /opt/search/libexec/opensearch/plugins
#   neap apply --wait examples/opensearch.yaml
#   curl -H "Authorization: Bearer $(neap token)" $(neap get services search | grep -o 'http://[^ ]*')_cat/nodes
kind: Service
name: search
instances: 3
stateful: {volume: 20Gi}
ports: {http: http, transport: tcp}
cpu: 0.5
memory: 1Gi
env: {OPENSEARCH_JAVA_HOME: /opt/search/lib/jvm}
run: |
  export OPENSEARCH_PATH_CONF=$PWD/config
  exec /opt/search/bin/opensearch -Ecluster.name="$NEAP_QUEUE" -Epath.logs="$NEAP_LOG_DIR"
config:
  config/opensearch.yml: |
    node.name: {{ instance }}
    path.data: {{ data }}
    network.bind_host: {{ bind }}
    network.publish_host: {{ host }}
    http.port: {{ port.http }}
    transport.port: {{ port.transport }}
    discovery.seed_hosts: {{ peers.transport }}
    cluster.initial_cluster_manager_nodes: {{ peers | '{instance}' }}
    cluster.routing.allocation.disk.threshold_enabled: false
  config/jvm.options: |
    -Xms384m
    -Xmx384m
    -javaagent:agent/opensearch-agent.jar
  config/log4j2.properties: |
    appender.console.type = Console
    appender.console.name = console
    rootLogger.level = info
    rootLogger.appenderRef.console.ref = console
# The next member is not stopped until every shard has all of its copies again.
ready: {http: "/_cluster/health?wait_for_status=yellow&wait_for_no_initializing_shards&timeout=1s", every: 2s}
health: {tcp: true, port: transport}
upgrade: {steady: 5s}
