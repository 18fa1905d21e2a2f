# Built from the Dockerfile. Tasks' pods run it too, to fetch their files, so every node must be able to pull it.
image: ""

# More than one needs `databaseSecret` and `settings.s3`.
replicas: 1

# A Secret whose key `url` is `postgres://…`. Without one, SQLite and all files are on a volume of this size.
databaseSecret: ""
volume:
  size: 50Gi
  storageClassName: ""

# A Secret of your own with the keys `token` and `secrets.key`. Without one they are made at the first install.
keysSecret: ""

# The server's settings file. `kubernetes.name` is the release's name.
settings:
  kubernetes:
    allowed_keys: []
    runtime_classes: []

# The server speaks plain HTTP inside the cluster. Put an Ingress or a load balancer with TLS in front of it.
service:
  type: ClusterIP

# Gateways in pods of their own, which serve while the server is down, and the TCP ports that services `listen` on.
gateways: 0
gatewayPorts: []

resources:
  requests: {cpu: 250m, memory: 256Mi}
nodeSelector: {}
tolerations: []
