PYTHON ?= python3
BIN := .venv/bin
# The install compiles nothing, so without cached bytecode each process of the tests would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test docs

run: .venv/installed
	$(BIN)/sparsemesh trial $(ARGS)

test: .venv/installed .venv/triton-3.6 .venv/triton-3.9
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

# Rewrites the tables and the chart in docs/ from benchmarks/results/.
docs: .venv/installed
	$(BIN)/python benchmarks/update_docs.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

# The oldest and the newest Triton that users have, for the tests to compile under.
.venv/triton-%: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ triton==$*.0
