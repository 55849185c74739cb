PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The demo needs only torch, so it does not wait for the development packages.
BASE := $(VENV)/.base
READY := $(VENV)/.ready

.PHONY: demo test lint bench
.DEFAULT_GOAL := demo

demo: $(BASE)
	$(BIN)/pytest -v -p no:randomly examples/test_training.py
	$(BIN)/python examples/diagnosis.py
	@# The first run compiles the virtual GPUs, which takes a few minutes.
	$(BIN)/pytest -v -s -p no:randomly examples/test_cuda_scripts.py

test: $(READY)
	@# The tests start hundreds of interpreters, which under PYTHONDONTWRITEBYTECODE would each compile it again.
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist loadfile $(PYTEST_ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python benchmarks/speed.py engines imports
	$(BIN)/python benchmarks/launching.py
	$(BIN)/python benchmarks/watching.py
	$(BIN)/python benchmarks/wide.py
	$(BIN)/python benchmarks/overhead.py calls floor
	$(BIN)/python benchmarks/advice.py
	$(BIN)/python benchmarks/virtual_gpus.py
	$(BIN)/python benchmarks/virtual_steps.py
	$(BIN)/python benchmarks/parity.py 256 1024
	$(BIN)/python benchmarks/resume.py
	$(BIN)/python benchmarks/fit.py times
	$(BIN)/python benchmarks/scaling.py 64 512

$(BASE): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$$(grep '^torch==' requirements-dev.txt)" numpy --editable .
	touch $@

$(READY): $(BASE) requirements-dev.txt
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	touch $@

include $(wildcard mk/*.mk)
