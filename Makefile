PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := -m pip install --quiet --disable-pip-version-check

# The real training tools are gigabytes, so they get an environment of their own.
HEAVY := .venv-integrations
# MindInsight pins an old protobuf and numpy.
MINDINSIGHT := .venv-mindinsight
TORCH := torch==2.13.0

.PHONY: demo test lint bench test-integrations test-crashes

demo: $(VENV)/.has-demo
	$(BIN)/python examples/actor_learner.py
	$(BIN)/steptally plot runs/cartpole/episodes --key return --smooth 0.95

test: $(VENV)/.has-test
	$(BIN)/pytest -q -n 2

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

test-integrations: $(HEAVY)/.has-tools $(MINDINSIGHT)/.has-tools
	MINDINSIGHT_PYTHON=$(abspath $(MINDINSIGHT))/bin/python $(HEAVY)/bin/pytest -q tests/integrations

test-crashes: $(VENV)/.has-test
	STEPTALLY_TEST_EVERY_OPERATION=1 $(BIN)/pytest -q -n 2 tests/faults/test_crash_rounds.py
	$(BIN)/python tests/crash_rounds.py $(or $(ROUNDS),1000)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python $(PIP) --editable ".[$*]"
	touch $@

# The CPU build of torch is a tenth of the size. If pip finds none, set TORCH_INDEX to PyTorch's.
$(HEAVY)/.has-tools: pyproject.toml
	$(PYTHON) -m venv $(HEAVY)
	$(HEAVY)/bin/python $(PIP) $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) $(TORCH)
	$(HEAVY)/bin/python $(PIP) $(TORCH) --editable ".[test,test-integrations]"
	touch $@

$(MINDINSIGHT)/.has-tools:
	$(PYTHON) -m venv $(MINDINSIGHT)
	$(MINDINSIGHT)/bin/python $(PIP) mindinsight==2.3.1 "numpy<2"
	touch $@
