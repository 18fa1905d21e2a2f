# Running totals of orders, by Spark Structured Streaming. After a crash or an upgrade it goes on from its checkpoint.
#
#   neap apply --wait examples/stream
#   neap exec totals -- sh -c 'echo north,12 > order && mv order $NEAP_DATA/inbox/first.csv'
#   neap logs -f totals
kind: Service
name: totals
stateful: true
spark:
  main: totals.py
  args: ["{{ data }}/inbox", "{{ data }}/checkpoint"]
  conf: {spark.sql.shuffle.partitions: 2}
ready: {run: test -e streaming}
