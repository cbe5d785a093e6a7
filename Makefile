PYTHON ?= python3
BIN := .venv/bin
# Holds what a plain `pip install .` resolves to, which is nnU-Net 2.8.1 wherever 2.9's requirements are unavailable.
PLAIN_BIN := .venv-plain/bin
UV_INSTALL := $(BIN)/uv pip install --quiet --system-certs
# On networks this small, one thread in each of two processes is faster than two threads in one.
# nnUNetv2_train uses every core regardless, so its idle threads must not spin.
SINGLE_THREADED := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE
PYTEST := $(SINGLE_THREADED) $(BIN)/pytest -n 2
# uv installs no bytecode. Without a cache, each of the tests' many subprocesses would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint test test-plain-install test-full gpu-check

demo: .venv/installed
	$(BIN)/nnUNetv2_mamba demo

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

test: lint test-plain-install
	$(PYTEST) --dist loadfile

test-plain-install: .venv-plain/installed
	$(SINGLE_THREADED) $(PLAIN_BIN)/pytest -m plain_install tests/workflow tests/training/test_safety.py tests/stored

test-full: test
	$(PYTEST) -m full --dist load

# Uses the active environment, and installs nothing.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

.venv/installed: pyproject.toml setup.py overrides.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(UV_INSTALL) --python $(BIN)/python --overrides overrides.txt --editable ".[dev]"
	touch $@

# uv links torch's gigabytes from its cache; pip resolves everything else.
.venv-plain/installed: .venv/installed
	$(PYTHON) -m venv .venv-plain
	$(UV_INSTALL) --python $(PLAIN_BIN)/python torch
	$(PLAIN_BIN)/pip install --quiet --no-compile --editable . pytest
	touch $@
