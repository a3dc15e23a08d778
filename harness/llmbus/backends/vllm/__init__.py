"""The back end that hands jobs to vLLM, which schedules, samples and caches by itself."""

import os

# These must be set before vLLM is imported. Its engine stays in this process, so that neither can
# outlive the other.
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
# A fork would copy the locks that our threads hold.
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
