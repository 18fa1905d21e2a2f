# A week of a tidal cluster: heavy batch work each night, and light queries by day, on nodes sized for the night.
#   neap sim examples/tides/week.yaml --with examples/tides/night-pool.yaml
kind: Nodes
name: batch
count: 40
cpu: 16
memory: 64Gi
labels: {role: batch}
---
kind: Queue
name: etl
---
kind: Queue
name: adhoc
---
kind: Arrival
name: nightly
queue: etl
at: 2027-01-04T22:00:00+08:00
repeat: [{every: 10m, times: 30}, {every: 1d, times: 7}]
steps:
  extract: {count: 20, cpu: 2, memory: 4Gi, takes: [8m, 10m, 12m]}
  aggregate: {after: extract, count: 32, gang: {min: 8}, cpu: 4, memory: 16Gi, takes: 40m}
  publish: {after: aggregate, cpu: 1, takes: 5m}
---
kind: Arrival
name: query
queue: adhoc
at: 2027-01-05T09:00:00+08:00
repeat: [{every: 3m, times: 200}, {every: 1d, times: 7}]
count: 8
cpu: 4
memory: 8Gi
takes: [4m, 6m, 9m]
