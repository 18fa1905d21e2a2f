# The same week on 8 batch nodes instead of 40. At night, batch work borrows the OLAP cluster, which is idle then.
kind: Nodes
name: batch
count: 8
cpu: 16
memory: 64Gi
labels: {role: batch}
---
kind: Nodes
name: olap
count: 32
cpu: 16
memory: 64Gi
labels: {role: olap}
taints: [olap]
---
kind: Pool
name: fixed
nodes: {role: batch}
---
kind: Pool
name: night
nodes: {role: olap}
tolerate: [olap]
open: {hours: "22:00-07:00", zone: Asia/Shanghai}
closing: preempt
---
kind: Queue
name: etl
pools: [fixed, night]
