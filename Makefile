PYTHON ?= python3
TORCH ?= torch==2.13.0
FAULTS ?= 500
SCRIPTS ?= 2000
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test quick lint campaign odd benchmark gpu-check

demo: $(READY)
	$(BIN)/relight demo

test: $(READY)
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

campaign: $(READY)
	$(BIN)/python -m compileall -q src
	FAULTS=$(FAULTS) $(BIN)/pytest -q -n 3 --dist worksteal tests/campaign tests/ranks/test_restarts.py

odd: $(READY)
	$(BIN)/python -m compileall -q src
	SCRIPTS=$(SCRIPTS) $(BIN)/pytest -q -n 3 --dist worksteal tests/odd

benchmark: $(READY)
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/snapshot.py
	$(BIN)/python benchmarks/whole_runs.py
	$(BIN)/python benchmarks/memory.py

# Installs nothing: it uses the torch, pytest and pytest-xdist that $(PYTHON) has.
gpu-check:
	$(PYTHON) -c "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"
	PYTHONPATH=src $(PYTHON) -m pytest -q -n 8 -m accelerator tests/guard tests/run tests/state tests/resume tests/memory
	PYTHONPATH=src $(PYTHON) benchmarks/overhead.py --device cuda --scales 8 --launches 1
	PYTHONPATH=src $(PYTHON) benchmarks/snapshot.py --device cuda --megabytes 500 --rounds 3

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)"
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
