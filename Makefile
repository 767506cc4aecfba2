PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all test-gpu lint

demo: .venv/installed
	$(BIN)/stoker demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

test-all: .venv/installed-dev
	STOKER_TEST_ALL=1 $(BIN)/pytest -n 2 --dist worksteal

test-gpu: test
	$(BIN)/pytest -m whole_gpu

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Stoker needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/installed
