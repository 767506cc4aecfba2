PYTHON ?= python3
BIN := .venv/bin
# The programs that exports are compared in. They come from conda-forge, if micromamba is on the PATH.
# Each has a prefix of its own, because in a shared one Ollama loads llama.cpp's libggml and aborts.
PROGRAMS := .venv/programs
MICROMAMBA := $(shell command -v micromamba)
CREATE := micromamba create --yes --quiet --override-channels --channel conda-forge

.PHONY: demo test test-oracles test-all test-gpu lint

demo: .venv/installed
	$(BIN)/stoker demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m 'not oracle'

test-oracles: .venv/installed-oracles $(if $(MICROMAMBA),$(PROGRAMS)/installed)
ifeq ($(MICROMAMBA),)
	@echo "micromamba is not on the PATH, so llama.cpp and Ollama were not installed. Their tests are skipped unless you have them." >&2
endif
	PATH="$(CURDIR)/$(PROGRAMS)/llama.cpp/bin:$(CURDIR)/$(PROGRAMS)/ollama/bin:$$PATH" \
		STOKER_TEST_ORACLES='lm_eval trl $(if $(MICROMAMBA),llama.cpp ollama)' \
		$(BIN)/pytest -n 2 --dist worksteal -m oracle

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

.venv/installed-oracles: pyproject.toml constraints.txt | .venv/installed-dev
	$(BIN)/pip install --constraint constraints.txt --editable '.[oracles]'
	@touch $@

$(PROGRAMS)/installed: Makefile | $(BIN)/pip
	rm -rf $(PROGRAMS)
	$(CREATE) --prefix '$(CURDIR)/$(PROGRAMS)/llama.cpp' 'llama.cpp=9222=cpu*'
	$(CREATE) --prefix '$(CURDIR)/$(PROGRAMS)/ollama' 'ollama=0.24.0=cpu*'
	@touch $@
