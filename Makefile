PYTHON ?= python3
BIN := .venv/bin
# The release that the tests are run on. Any from 2.11 works: make test TORCH=torch
TORCH ?= torch==2.13.0

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/ptq quantize HuggingFaceTB/SmolLM2-135M --config demo -o out/demo --overwrite

test: .venv/installed
	$(BIN)/python -m pytest -q

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q '$(TORCH)'
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
