PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
# Bytecode for all that is installed takes long to make. This leaves it for what every command starts with.
WARM := PYTHONDONTWRITEBYTECODE= $(BIN)/cotenant run --help >/dev/null
NATIVE := CMakeLists.txt $(wildcard */native/* cotenant/shim/* cotenant/l1/native/* cotenant/l1/include/*)

.PHONY: run test lint

run: $(VENV)/.installed
	$(BIN)/cotenant run $(ARGS)
ifeq ($(ARGS),)
	@$(BIN)/python -c 'from cotenant.gpu.driver import find_gpu; find_gpu()' 2>/dev/null || { echo; $(BIN)/cotenant plan; }
endif

test: $(VENV)/.installed-dev
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "cotenant needs Python 3.11 or later: set PYTHON=" or 0)'
	@command -v $(firstword $(CXX)) >/dev/null || { echo "cotenant needs a C++ compiler: install g++"; exit 2; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(PIP) --editable .
	@$(WARM)
	@touch $@

$(VENV)/.installed-dev: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	@$(WARM)
	@touch $@ $(VENV)/.installed
