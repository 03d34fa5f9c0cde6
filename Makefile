PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal
# Or each process that a test starts would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow lint

install: .venv/requirements.installed

demo: install
	$(BIN)/mindling demo

test: .venv/requirements-dev.installed
	$(PYTEST) -m "not slow"

test-slow: .venv/requirements-dev.installed
	$(PYTEST) -m slow

lint: .venv/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p mindling -p benchmarks
	$(BIN)/mypy docs/write_options.py
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Mindling needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/%.installed: %.txt requirements.txt requirements-serve.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --requirement $<
	touch $@
