PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: install demo test test-quick test-full lint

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
