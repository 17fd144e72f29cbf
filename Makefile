PYTHON ?= python3
TORCH ?= torch==2.13.0
FAULTS ?= 500
SEED ?= 0
SCRIPTS ?= 2000
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
CUDA_VENV ?= build/cuda-venv
ON_CUDA_HOST := PYTHONPATH=tests $(CUDA_VENV)/bin/python -m support.cuda_host

.PHONY: demo test quick lint campaign odd benchmark cuda-host cuda-coverage gpu-check

demo: $(READY)
	$(BIN)/relight demo

test: $(READY) build/deepspeed build/quantizers
	PYTHONPATH=tests $(BIN)/python -m support.sim
	$(BIN)/python -m compileall -q src  # The tests start hundreds of processes, which may not write bytecode.
	$(BIN)/pytest -q -n 3 --dist worksteal  # Three on two cores, since many tests wait.

quick: $(READY)
	$(BIN)/pytest -q -n 2 -m "not slow"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Four on two cores, since a run often waits. A campaign in pieces has the restarts of several ranks in its first.
campaign: $(READY) build/deepspeed
	$(BIN)/python -m compileall -q src
	FAULTS=$(FAULTS) SEED=$(SEED) TORCHINDUCTOR_CACHE_DIR=$(CURDIR)/build/inductor \
		$(BIN)/pytest -q -n 4 --dist worksteal tests/campaign $(if $(filter 0,$(SEED)),tests/ranks/test_restarts.py)

odd: $(READY)
	$(BIN)/python -m compileall -q src
	SCRIPTS=$(SCRIPTS) $(BIN)/pytest -q -n 3 --dist worksteal tests/odd

benchmark: $(READY) $(CUDA_VENV)/.ready
	$(BIN)/python benchmarks/overhead.py
	CUDA_HOST_VALUES=0 PYTHONPATH=tests:src $(CUDA_VENV)/bin/python -m support.cuda_host \
		benchmarks/overhead.py --device cuda --models GPT2 GraphNet --least-step-ms 0
	$(BIN)/python benchmarks/step_parts.py
	$(BIN)/python benchmarks/large_state.py
	$(BIN)/python benchmarks/snapshot.py
	$(BIN)/python benchmarks/whole_runs.py
	$(BIN)/python benchmarks/resume.py
	$(BIN)/python benchmarks/memory.py

# The check for a real card, over the stand-in. Two cores need more time for it than a card's machine has.
cuda-host: $(CUDA_VENV)/.ready
	$(CUDA_VENV)/bin/python -m compileall -q src tests/support
	$(ON_CUDA_HOST) tests/gpu_check.py tests --limit-s 1500
	$(ON_CUDA_HOST) tests/gpu_check.py benchmarks

cuda-coverage: $(CUDA_VENV)/.ready
	$(ON_CUDA_HOST) tests/cuda_coverage.py

gpu-check:
	$(PYTHON) tests/gpu_check.py tests; failed=$$?; $(PYTHON) tests/gpu_check.py benchmarks && exit $$failed

# Apart from the environment, where Transformers and Lightning would import it in every test.
build/deepspeed: | $(READY)
	$(BIN)/pip install -q einops hjson msgpack py-cpuinfo pydantic
	DS_ACCELERATOR=cpu $(BIN)/pip install -q --no-build-isolation --no-deps --target $@ deepspeed

build/quantizers: | $(READY)
	$(BIN)/pip install -q --no-deps --target $@ bitsandbytes torchao

$(CUDA_VENV)/.ready: tests/cuda/requirements.txt
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install -q -r $<
	touch $@

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)"
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
