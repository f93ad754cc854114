PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test demo

test: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy & types=$$!; $(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadgroup; tests=$$?; wait $$types && exit $$tests

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
