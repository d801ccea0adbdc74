PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# For `make reports`, such as ARGS="rag --scale full".
ARGS ?=
# For `make colab-check`: Colab's Python, and a place for Colab's packages (7 GB with PyPI's torch).
COLAB_PYTHON ?= python3.13
COLAB_VENV ?= .venv-colab

.PHONY: reports gallery test lint colab-check

reports: $(VENV)/.installed
	$(BIN)/labkit run $(ARGS)

gallery: $(VENV)/.installed
	$(BIN)/labkit run
	$(BIN)/python docs/reports/collect.py

test: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

colab-check: $(COLAB_VENV)/.installed
	OMP_NUM_THREADS=1 $(COLAB_VENV)/bin/python -m pytest --noconftest tests/colab_check.py

$(COLAB_VENV)/.installed: .ci/colab-packages.txt
	$(COLAB_PYTHON) -m venv $(COLAB_VENV)
	$(COLAB_VENV)/bin/python -m pip install --quiet --requirement $<
	touch $@

$(VENV)/.installed: pyproject.toml requirements.txt constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "labkit needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
