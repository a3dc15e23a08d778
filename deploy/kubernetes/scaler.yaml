apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: llmbus-worker
spec:
  scaleTargetRef:
    name: llmbus-worker
  minReplicaCount: 0
  maxReplicaCount: 4
  pollingInterval: 5
  cooldownPeriod: 900 # seconds of an empty queue before the last worker stops
  triggers:
    # XLEN counts requests that wait or run. Name no consumerGroup: KEDA would then count only
    # what workers have in hand, which stays at zero while there is no worker.
    - type: redis-streams
      metadata:
        address: redis.llmbus.svc.cluster.local:6379 # in full: KEDA runs in another namespace
        databaseIndex: "0"
        stream: "llmbus:{default}:requests"
        streamLength: "16" # for each worker
      authenticationRef:
        name: llmbus-redis
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: llmbus-redis
spec:
  secretTargetRef:
    - parameter: password
      name: llmbus
      key: redis-password
