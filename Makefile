PYTHON ?= python3.15
MODEL ?= demo
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/ccs demo --model "$(MODEL)" $(ARGS)

test: .venv/installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --upgrade --editable ".[dev]"
	touch $@
