apiVersion: v2
name: neap
description: Runs Spark applications, workflows and jobs in fair queues
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.33.0-0"
