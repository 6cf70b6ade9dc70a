PYTHON ?= python3
BIN := .venv/bin
WORKERS := auto
PYTEST := $(BIN)/pytest -q -n $(WORKERS) --maxprocesses 8 --dist worksteal
# Of transformers. constraints.txt has the newest.
OLDEST := 5.17
# The install compiles nothing, so without cached bytecode each process of the tests would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE
# A third of the tests' time goes to compilers, which take about a tenth less on huge pages.
test: export GLIBC_TUNABLES ?= glibc.malloc.hugetlb=1

.PHONY: run test beside-pytest lint pytest pytest-oldest docs families

run: .venv/installed
	$(BIN)/sparsemesh trial $(ARGS)

# The installs run side by side. Then the linters, and after them the oldest transformers, take one process beside the
# tests' workers, so that no core waits for a second run to start and to end.
test:
	$(MAKE) --no-print-directory --jobs pytest beside-pytest

beside-pytest: lint .venv/transformers-$(OLDEST)
	$(MAKE) --no-print-directory pytest-oldest WORKERS=0

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

pytest: .venv/installed .venv/triton-3.6 .venv/triton-3.9
	$(PYTEST) $(ARGS)

# The newer huggingface_hub in .venv announces a pytest plugin that the older one lacks.
pytest-oldest: .venv/installed .venv/transformers-$(OLDEST)
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/.venv/transformers-$(OLDEST)/site-packages $(PYTEST) -p no:huggingface_hub \
		-m 'not newest_only' tests/hf

# Rewrites the table in docs/guide/models.md from the sweeps. They all write one file, so they run in one process.
families: .venv/installed
	WRITE_FAMILIES=1 $(BIN)/pytest -q -m families tests/hf

# Rewrites the figures in README.md, and the tables and charts in docs/, from benchmarks/results/.
docs: .venv/installed
	$(BIN)/python benchmarks/update_docs.py

# An environment of an older Python would stay, and fail the next try too.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'This needs Python 3.11 or newer. Name one, as in: make run PYTHON=python3.12' >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo 'Installing into .venv. With a CUDA build of torch, that is several GB and some minutes.'
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

# The oldest and the newest Triton that users have, for the tests to compile under.
.venv/triton-%: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ triton==$*.0

# With the packages that it needs in other versions than the newest does. The simulator knows a library by
# the name site-packages.
.venv/transformers-%: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@/site-packages transformers==$*.0 huggingface-hub==1.33.0
	$(BIN)/pip install --quiet --no-compile --target $@/site-packages --upgrade httpx==0.29.0
