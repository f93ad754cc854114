PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

OLDEST := .venv-oldest
PARALLEL := -n auto --maxprocesses 8 --dist loadgroup

# pip compiles no bytecode here, so Python must keep that of the modules which are used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-oldest test-mlu demo

test: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy & types=$$!; $(BIN)/pytest -q $(PARALLEL); tests=$$?; wait $$types && exit $$tests

# fuse and replay on the oldest supported torch and Triton.
test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -q $(PARALLEL) -m "not newest_only" tests/capture tests/passes tests/replay

# The mlu profile on the oldest and the newest of Cambricon's Triton versions.
test-mlu: mlu-3.2 mlu-3.4

mlu-%: $(VENV)/.installed .triton-%/.installed
	for mode in interpret compile; do PYTHONPATH=.triton-$*:src $(BIN)/python tools/check_mlu.py $$mode $* || exit; done

demo: .venv-demo/.installed
	.venv-demo/bin/python examples/demo.py

.venv-demo/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e . torchvision
	touch $@

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	touch $@

# Up to Triton 3.6, the interpreter needs NumPy below 2.4.
$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -q --no-compile torch==2.11.0 torchvision==0.26.0 "triton==3.6.*" "numpy<2.4" \
		hypothesis pytest pytest-xdist -e ".[models]"
	touch $@

.PRECIOUS: .triton-%/.installed
.triton-%/.installed: | $(VENV)/.installed
	$(BIN)/pip install -q --no-compile --no-deps --upgrade --target $(@D) "triton==$*.*" "numpy<2.4"
	touch $@
