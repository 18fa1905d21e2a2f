# When both have work waiting, retail gets three times the room that research does.
#   neap apply examples/queues.yaml
kind: Queue
name: retail
weight: 3
---
kind: Queue
name: retail/adhoc
max: {cpu: 1, memory: 2Gi}
---
kind: Queue
name: research
