PYTHON ?= python3
GPU_PYTHON ?= 3.12
GPU_MACHINE ?= x86_64
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: install demo test test-quick test-full lint gpu-pack

install: .venv/installed

# TORCH picks a build: `make test TORCH=torch==2.13.0`.
.venv/installed: setup.cfg setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install $(TORCH) --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/finetune demo

test: install
	$(PYTEST)

test-quick: install
	$(PYTEST) -m "not slow and not full"

test-full: install
	$(PYTEST) -m ""

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Wheels for a GPU machine with no network; see docs/doctor.md. GPU_EXTRAS=bitsandbytes adds that package.
gpu-pack:
	$(PYTHON) scripts/pack_for_gpu.py --python $(GPU_PYTHON) --machine $(GPU_MACHINE) $(GPU_EXTRAS)
