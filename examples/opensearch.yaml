# A team's own OpenSearch cluster. Another team changes the queue, and gets another cluster under another name.
# `opensearch` and its Java must be on the server's PATH, as they are in an environment from conda-forge.
#
#   neap apply --wait examples/opensearch.yaml
#   curl -H "Authorization: Bearer $(neap token)" search.retail.localhost:7080/_cat/nodes
kind: Queue
name: retail
---
kind: Service
name: search
queue: retail
instances: 3
stateful: {volume: 20Gi}
ports: {http: http, transport: tcp}
cpu: 0.5
memory: 1Gi
run: |
  export OPENSEARCH_PATH_CONF=$PWD/config
  export OPENSEARCH_JAVA_HOME=$(dirname "$(dirname "$(readlink -f "$(command -v java)")")")
  exec opensearch -Ecluster.name="$NEAP_QUEUE" -Epath.logs="$NEAP_LOG_DIR"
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
