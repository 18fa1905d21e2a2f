# A retailer's night. Orders arrive by the hour; once a day is whole, Spark adds it up, each region gets
# a report, a container packs them, and Flink ranks the products. A failure or a late night is told of.
#
#   neap apply examples/night
#   echo https://hooks.slack.com/services/… | neap secret set retail/alerts
#   neap backfill ingest --from 2026-12-20T01:00 --to 2026-12-27T00:00 --detach
#   neap backfill nightly --from 2026-12-21 --to 2026-12-27
#
# Both go on running by their schedules until `neap pause`. Packing needs Docker or Podman.
kind: Queue
name: retail/night
max: {cpu: 4, memory: 8Gi}
---
kind: Job
name: ingest
queue: retail/night
schedule: {cron: "0 * * * *", zone: Asia/Shanghai, missed: all, max_running: 4}
params: {lake: /var/tmp/neap-lake}
run: [python3, ingest.py, "{{ lake }}/orders/{{ interval_start | '%F/%H' }}.csv"]
files: [ingest.py]
cpu: 0.5
locks: {tills: 2} # the tills' database takes two readers at once
retries: 3
retry_on: [75] # it is busy
---
kind: Workflow
name: nightly
queue: retail/night
schedule: {cron: "30 2 * * *", zone: Asia/Shanghai}
params: {lake: /var/tmp/neap-lake, flink_home: ""}
deadline: 4h
notify:
  - {on: [failure, late], slack: {secret: alerts}}
steps:
  hours:
    wait: {workflow: ingest, from: "{{ date - 1d }}", to: "{{ date }}"}
    timeout: 6h
  aggregate:
    after: [hours]
    spark:
      main: aggregate.py
      args: ["{{ lake }}/orders/{{ date - 1d }}"]
      executors: {min: 1, max: 2}
      conf: {spark.sql.shuffle.partitions: 2}
      log_level: warn
    memory: 2Gi
    retry_memory: 4Gi
    outputs: [totals.csv]
    values: [regions]
  report:
    after: [aggregate]
    each: "{{ steps.aggregate.regions }}"
    run: mkdir reports && grep "^$NEAP_ITEM," totals.csv > "reports/$NEAP_ITEM.csv"
    cpu: 0.25
    outputs: [reports]
  pack:
    after: [report]
    image: docker.io/library/busybox:1.37
    run: tar czf reports.tar.gz reports && wc -l reports/*
    outputs: [reports.tar.gz]
  rank:
    after: [aggregate]
    if: flink_home != ''
    run: ["{{ flink_home }}/bin/sql-client.sh", -Dexecution.target=local, --file, rank.sql]
    env: {FLINK_LOG_DIR: .}
    files: [rank.sql]
    memory: 2Gi
    outputs: [best]
