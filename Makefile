# Each target does its own set-up. All that it needs is Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python

.PHONY: demo test lint bench soak package clean

demo: $(VENV)/.core
	@$(BIN)/perdure demo

test: $(VENV)/.test
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.test
	PERDURE_SOAK=1 $(BIN)/pytest -n auto --timeout 0 -rP tests/power

package: $(BIN)/uv
	UV=$(abspath $(BIN)/uv) PYTHON=$(PYTHON) .ci/package

clean:
	rm -rf $(VENV) dist

$(BIN)/uv:
	@echo "Setting up $(VENV) ..."
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/pip install --quiet --disable-pip-version-check uv

$(VENV)/.core: pyproject.toml | $(BIN)/uv
	@$(INSTALL) --editable . && touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[all]' --group test --group lint && touch $@

$(VENV)/.bench: $(VENV)/.test
	$(INSTALL) --group bench && touch $@
