# A retailer's month: prepare the data, aggregate it with Spark, and print a report.
#   neap run examples/retail/retail.yaml --param month=2026-11
kind: Queue
name: retail/etl
max: {cpu: 4, memory: 8Gi}
---
kind: Workflow
name: monthly-sales
queue: retail/etl
params: {month: 2026-12, orders: 50000}
steps:
  catalog:
    run: [python3, prepare.py, catalog]
    files: [prepare.py]
    outputs: [products.csv]
  orders:
    run: [python3, prepare.py, orders, "{{ index }}", "{{ month }}", "{{ orders }}"]
    count: 4 # one task for each region; they all write into `orders`
    cpu: 0.5
    files: [prepare.py]
    outputs: [orders]
  aggregate:
    after: [catalog, orders]
    spark:
      main: aggregate.py
      executors: {min: 1, max: 4} # on one machine, as many cores as there are, up to four
      conf: {spark.sql.shuffle.partitions: 4}
      log_level: warn
    outputs: [totals.json]
    retries: 1
    timeout: 10m
  report:
    after: [aggregate]
    run: [python3, report.py, "{{ month }}"]
    files: [report.py]
