PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-long test-slow test-bounds test-latest test-package test-gpu lint docs notebooks bench

demo: .venv/dev-installed
	$(BIN)/python -m pyro_disco demo

# Each worker has one core. A test of threads asks for more, which must then not spin.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test: .venv/dev-installed
	$(PYTEST)

test-long: .venv/dev-installed
	$(PYTEST) -m "long and not slow"

test-slow: .venv/dev-installed
	$(BIN)/python -m pytest -m slow

# numba's cache does not record the checks, so they get a cache of their own.
test-bounds: .venv/dev-installed
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(CURDIR)/build/bounds $(MAKE) test test-long

# The newest Python that conda-forge's small torch supports. It gets ArviZ 1.x and a newer tifffile.
# `make test-latest TESTS=` runs the whole suite there.
LATEST_PYTHON ?= 3.14
TESTS ?= tests/images/test_files.py tests/diagnostics tests/plots pyro_disco/diagnostics
test-latest: .venv-latest/installed
	.venv-latest/bin/python -m pytest -m "not slow" $(TESTS)

.venv-latest/installed: pyproject.toml
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-latest --channel conda-forge python=$(LATEST_PYTHON) "pytorch-cpu<2.16" pip
	.venv-latest/bin/python -m pip install --quiet --editable ".[test]"
	touch $@

# The tests use a GPU wherever they find one.
test-gpu: test test-long
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(BIN)/python -m tests.benchmarks devices

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-package:
	tests/package.sh $(PYTHON) $(LATEST_PYTHON)

docs: .venv/dev-installed
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/manual

# Threads that spin while they wait stall each other when another job shares the cores.
notebooks: .venv/notebooks-installed
	OMP_WAIT_POLICY=passive TQDM_DISABLE=1 PYTHONWARNINGS=ignore::FutureWarning:arviz PATH="$(CURDIR)/$(BIN):$$PATH" jupyter-execute --inplace --timeout 300 notebooks/*.ipynb

# ONLY picks benchmarks by name, as in `make bench ONLY=sweeps`.
bench: .venv/bench-installed
	$(BIN)/python -m tests.benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@
