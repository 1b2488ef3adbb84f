# Each target sets up .venv by itself. To choose the interpreter: make train PYTHON=python3.11
# For an accelerator: make train EXTRA=cuda, or EXTRA=tpu

# The first of these that runs and is new enough. Being on PATH does not prove either.
PYTHON ?= $(shell for python in python3.12 python3.13 "$$(pyenv prefix 3.12 2>/dev/null)/bin/python3.12" python3 python3.11; do \
	$$python -c 'import sys, venv, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile

.PHONY: train test test-slow lint

train: .venv/.runtime $(addprefix .venv/.,$(EXTRA))
	$(BIN)/python -m k3jax.train --config=quickstart.py $(FLAGS)

test: .venv/.dev
	$(PYTEST) -m "not slow" $(FLAGS)

test-slow: .venv/.dev
	$(PYTEST) -m slow $(FLAGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo "k3jax needs Python 3.11 or newer, with its venv module" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.runtime: setup.cfg constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

.venv/.dev .venv/.cuda .venv/.tpu .venv/.wandb: .venv/.%: .venv/.runtime
	$(INSTALL) --editable '.[$*]'
	@touch $@
