PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
WORKER_INSTALLED := .venv/.installed-worker
GPU_PYTHON := HF_HUB_OFFLINE=1 PYTHONPATH=harness:templates:plugins:$$PYTHONPATH \
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON))
# Two processes, each with its files' shared workers. A thread that waits must leave its core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile
KERNELS := $(wildcard harness/llmbus/kernels/c/*)

.PHONY: run test test-all test-extended test-backends test-clients test-slow test-gpu benchmark-gpu lint redis arm gpu

run: $(WORKER_INSTALLED) redis ## Chat with a small model behind a private Redis
	@$(BIN)/llmbus demo $(ARGS)

test: $(INSTALLED) redis ## Every area, on a real Redis and a small real model
	$(PYTEST) -m 'not slow and not extended' $(ARGS)

test-all: test test-extended test-clients test-backends

test-extended: $(INSTALLED) redis arm ## Every family, instruction set and outage
	$(PYTEST) -m 'extended and not slow' $(ARGS)

# Its models would take gigabytes of the disk, if those of the tests that pass were kept.
test-backends: $(INSTALLED) redis ## One contract on the fused decoder, llama.cpp and vLLM
	$(BIN)/python -m tests.backends.prepare
	$(PYTEST) -o tmp_path_retention_policy=failed tests/backends $(ARGS)

test-clients: $(INSTALLED) redis ## Real clients and a real browser, against the gateway
	@scripts/ensure chromium chromium chromium
	@scripts/ensure npm npm
	$(BIN)/python -m tests.clients.run $(ARGS)

test-slow: $(INSTALLED) redis ## Tests on SmolLM2-1.7B and SmolLM3-3B
	$(BIN)/pytest -m slow $(ARGS)

# These three install nothing, and need no network.
gpu:
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU")'

test-gpu: gpu ## The Triton kernels and tiny random models on CUDA, with the packages that are there
	LLMBUS_TEST_DEVICE=cuda $(GPU_PYTHON) -m pytest tests/gpu $(ARGS)

benchmark-gpu: gpu ## Random 8B and 0.6B models beside llama-server and transformers, in ten minutes
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

redis:
	@scripts/ensure redis-server redis-server redis

arm: # Without these, only the tests of the Arm kernels fail.
	-@scripts/ensure aarch64-linux-gnu-gcc gcc-aarch64-linux-gnu
	-@scripts/ensure qemu-aarch64 qemu-user

define install
@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("llmbus needs Python 3.11 or later: make PYTHON=python3.11")'
@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
@scripts/prefer-cpu-torch $(BIN)/pip
@scripts/install $(BIN)/pip $(1)
@touch $@ $(WORKER_INSTALLED)
endef

RUN_EXTRAS := worker,gateway
ALL_EXTRAS := worker,gateway,tracing,dev
BUILT_FROM := pyproject.toml constraints.txt setup.py $(KERNELS)

$(WORKER_INSTALLED): $(BUILT_FROM)
	$(call install,$(RUN_EXTRAS))

$(INSTALLED): $(BUILT_FROM)
	$(call install,$(ALL_EXTRAS))
