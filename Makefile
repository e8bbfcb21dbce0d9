PYTHON ?= python3
BIN := .venv/bin
# The release that the tests are run on. Any from 2.11 works: make test TORCH=torch
TORCH ?= torch==2.13.0
# The test models are tiny, so processes use the cores better than threads do.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8

.PHONY: demo test test-slow lint

demo: .venv/bin/ptq
	$(BIN)/ptq quantize HuggingFaceTB/SmolLM2-135M --config demo -o out/demo --overwrite

test: .venv/installed
	$(PYTEST) -m "not slow"

test-slow: .venv/installed
	$(PYTEST) -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/bin/ptq: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q '$(TORCH)'
	$(BIN)/pip install -q -e .

.venv/installed: pyproject.toml | .venv/bin/ptq
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
