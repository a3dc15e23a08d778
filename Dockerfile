# Targets: cpu (the default), cuda, vllm and gateway. docs/docker.md describes them.
# Each has a build stage that fills /opt/llmbus, and takes only that folder from it.

FROM python:3.11-slim-bookworm AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 llmbus \
    && install -d -o llmbus -g llmbus /cache
ENV PATH=/opt/llmbus/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /home/llmbus
ENTRYPOINT ["llmbus"]


FROM base AS toolchain
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential \
    && rm -rf /var/lib/apt/lists/* \
    && python -m venv /opt/llmbus
WORKDIR /src
COPY constraints.txt .

FROM toolchain AS build-gateway
COPY . .
RUN --mount=type=cache,target=/root/.cache pip install -c constraints.txt ".[gateway,tracing]"

FROM toolchain AS build-cpu
ARG CPU_TORCH_INDEX=https://download.pytorch.org/whl/cpu
# Only torch itself comes from that index, which lacks the pinned versions of what torch needs.
RUN --mount=type=cache,target=/root/.cache \
    pip install -c constraints.txt --no-deps --index-url "$CPU_TORCH_INDEX" torch
COPY . .
ARG EXTRAS=worker
# The kernels are optional for pip, so the import is what fails a build that lacks them.
RUN --mount=type=cache,target=/root/.cache \
    pip install -c constraints.txt ".[gateway,tracing,$EXTRAS]" && python -c "import llmbus.kernels._cpu"

# The wheels bring CUDA's libraries, and the NVIDIA Container Toolkit brings the driver.
FROM toolchain AS build-cuda
ARG CUDA_TORCH_INDEX=https://pypi.org/simple
RUN --mount=type=cache,target=/root/.cache \
    pip install -c constraints.txt --no-deps --index-url "$CUDA_TORCH_INDEX" torch
COPY . .
RUN --mount=type=cache,target=/root/.cache \
    pip install -c constraints.txt ".[gateway,tracing,worker]" && python -c "import llmbus.kernels._cpu"

# Without constraints.txt: vLLM pins its own torch and transformers.
FROM toolchain AS build-vllm
COPY . .
RUN --mount=type=cache,target=/root/.cache pip install ".[vllm]"


FROM base AS gateway
COPY --from=build-gateway /opt/llmbus /opt/llmbus
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD curl -fsS --noproxy "*" "http://127.0.0.1:8000/health"
CMD ["gateway", "--host", "0.0.0.0", "--port", "8000"]

FROM base AS worker-base
COPY predict_redis.py /usr/local/bin/
ENV XDG_CACHE_HOME=/cache LLMBUS_METRICS_HOST=0.0.0.0 LLMBUS_METRICS_PORT=9400
EXPOSE 9400
# The start period covers a model's download, and ends at the first success.
HEALTHCHECK --interval=10s --timeout=5s --start-period=60m \
    CMD curl -fsS --noproxy "*" "http://127.0.0.1:$LLMBUS_METRICS_PORT/ready"
CMD ["serve"]

# Triton, which torch and vLLM use on a GPU, compiles its launchers at run time.
FROM worker-base AS gpu-base
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
ENV TRITON_CACHE_DIR=/cache/triton

FROM gpu-base AS vllm
COPY --from=build-vllm /opt/llmbus /opt/llmbus
ENV LLMBUS_BACKEND=vllm
USER 10001

FROM gpu-base AS cuda
COPY --from=build-cuda /opt/llmbus /opt/llmbus
USER 10001

FROM worker-base AS cpu
COPY --from=build-cpu /opt/llmbus /opt/llmbus
USER 10001
