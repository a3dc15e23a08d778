# Redis, the gateway and one kind of worker. Settings go in .env; docs/docker.md has the rest.
#
#   docker compose up                    a worker on the CPU
#   docker compose up --scale worker=3   three of them
#   docker compose --profile gpu up      a worker on NVIDIA GPUs instead
#   docker compose --profile vllm up     the same, through vLLM
#   docker compose --profile cpu --profile embed up   also an embedding model, on a queue of its own

x-llmbus: &llmbus
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: &logging
    driver: local # rotates, which the default driver does not
  depends_on:
    redis:
      condition: service_healthy

x-bus: &bus
  LLMBUS_REDIS_URL: redis://redis:6379/0
  LLMBUS_REDIS_PASSWORD: ${LLMBUS_REDIS_PASSWORD:-}
  LLMBUS_QUEUE: ${LLMBUS_QUEUE:-default}

# No container name and no published port, so that any number can run.
x-worker: &worker
  <<: *llmbus
  env_file:
    - path: .env
      required: false
  environment:
    <<: *bus
    LLMBUS_MODEL: ${LLMBUS_MODEL:-}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - models:/cache
  stop_grace_period: ${STOP_GRACE_PERIOD:-40s} # --drain-timeout, and time to hand work back

x-gpu-worker: &gpu-worker
  <<: *worker
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]

services:
  redis:
    image: redis:7.4-alpine
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${LLMBUS_REDIS_PASSWORD:-}
    environment:
      REDISCLI_AUTH: ${LLMBUS_REDIS_PASSWORD:-}
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 5s
      start_period: 5m # replaying a long append-only file
    ports:
      - 127.0.0.1:${REDIS_PORT:-6379}:6379
    volumes:
      - redis:/data
    restart: unless-stopped
    logging: *logging

  gateway:
    <<: *llmbus
    build:
      context: .
      target: gateway
    environment:
      <<: *bus
      LLMBUS_QUEUE: ${LLMBUS_QUEUE:-default} ${EMBED_QUEUE:-embeddings}
      LLMBUS_API_KEY: ${LLMBUS_API_KEY:-}
      OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}
      LLMBUS_ALLOW_HOST: gateway # its name on the stack's network
    ports:
      - 127.0.0.1:${GATEWAY_PORT:-8000}:8000
    stop_grace_period: 30s # open requests get 25 s to finish

  worker:
    <<: *worker
    profiles: ["", cpu] # "" is active only when no profile is named
    build:
      context: .
      target: cpu
      args: [CPU_TORCH_INDEX, EXTRAS]

  worker-gpu:
    <<: *gpu-worker
    profiles: [gpu]
    build:
      context: .
      target: cuda
      args: [CUDA_TORCH_INDEX]

  worker-vllm:
    <<: *gpu-worker
    profiles: [vllm]
    build:
      context: .
      target: vllm
    shm_size: 8gb # its processes talk through shared memory

  embedder:
    <<: *worker
    profiles: [embed]
    env_file: [] # what .env says of models is meant for the one that generates
    environment:
      <<: *bus
      LLMBUS_QUEUE: ${EMBED_QUEUE:-embeddings}
      LLMBUS_MODEL: ${EMBED_MODEL:-sentence-transformers/all-MiniLM-L6-v2}
      LLMBUS_BITS: ${EMBED_BITS:-}
      HF_TOKEN: ${HF_TOKEN:-}
    build:
      context: .
      target: cpu
      args: [CPU_TORCH_INDEX, EXTRAS]

volumes:
  models:
  redis:
