PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# TORCH=cpu takes PyTorch's small build without GPU support, from PyTorch's own index.
TORCH ?= default
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile -ra

.PHONY: demo docs federation gpu-check quick test lint

demo: .venv/installed
	$(BIN)/python -m server.simulate scenarios/three_hospitals.yaml

federation: .venv/installed
	$(BIN)/dpvger federation

gpu-check: .venv/installed
	$(BIN)/python -m benchmarks.gpu

quick: .venv/installed
	$(PYTEST) -m "not slow"

test: .venv/installed
	$(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python -m mkdocs build --strict

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	@$(PYTHON) -c 'from dpvger.base.machine import refuse_other_platforms as check; check()'
	$(if $(filter-out cpu default,$(TORCH)),$(error TORCH is cpu or default, not $(TORCH)))
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv; this takes a few minutes the first time."
ifeq ($(TORCH),cpu)
	$(PIP) --no-deps --index-url https://download.pytorch.org/whl/cpu torch
else ifeq ($(shell uname -s),Linux)
	@test -e $@ || echo "Warning: on Linux, PyPI's PyTorch brings about 3 GB of CUDA packages. If you have no" \
		"NVIDIA GPU, press Ctrl-C and run this for the small build: make $(MAKECMDGOALS) TORCH=cpu"
endif
	$(PIP) -e '.[dev]'
	touch $@
