# Workers, a gateway and a KEDA scaler for one queue. Redis and the Secret `llmbus` are yours to
# provide: docs/kubernetes.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: llmbus

resources:
  - gateway.yaml
  - worker.yaml
  - scaler.yaml

# Targets of the Dockerfile, in your own registry.
images:
  - name: llmbus-gateway
    newName: registry.example.com/llmbus-gateway
    newTag: 0.1.0
  - name: llmbus-worker
    newName: registry.example.com/llmbus-cpu
    newTag: 0.1.0

# A generated name holds a hash of the values, so a change here replaces the pods that read it.
configMapGenerator:
  - name: llmbus-bus
    literals:
      # scaler.yaml repeats both, and a label in worker.yaml repeats the queue.
      - LLMBUS_REDIS_URL=redis://redis.llmbus.svc.cluster.local:6379/0
      - LLMBUS_QUEUE=default
  - name: llmbus-worker
    literals:
      # Every flag of `llmbus serve` is a variable: --max-batch is LLMBUS_MAX_BATCH.
      - LLMBUS_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      # Stays when the model changes. It is the queue's name, because the gateway knows no other
      # until the first worker has run.
      - LLMBUS_SERVED_MODEL_NAME=default
      - LLMBUS_MAX_BATCH=16 # streamLength in scaler.yaml
      - LLMBUS_DRAIN_TIMEOUT=110 # 10 s under terminationGracePeriodSeconds in worker.yaml
      - LLMBUS_LOG_FORMAT=json
