PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test docs

run: .venv/installed
	$(BIN)/sparsemesh trial $(ARGS)

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

# Rewrites the tables in docs/benchmarks.md from benchmarks/results/.
docs: .venv/installed
	$(BIN)/python benchmarks/update_docs.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
