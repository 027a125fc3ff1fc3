PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: install demo test test-oldest format pins

install: .venv/installed

demo: .venv/installed
	$(BIN)/codemill demo

test: .venv/installed-for-tests test-oldest
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest

# The engine again, on the oldest transformers that pyproject.toml admits.
test-oldest: .venv/installed-for-tests .venv/oldest/installed
	PYTHONPATH=.venv/oldest $(BIN)/python -c "import transformers as t; assert t.__version__[:5] == '5.17.'"
	PYTHONPATH=.venv/oldest $(BIN)/pytest --disable-plugin-autoload tests/engine/test_against_transformers.py

format: .venv/installed-for-tests
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Pins what is installed. torch's own CUDA packages follow from its pin.
pins: .venv/installed-for-tests
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip | sed 's/+.*//' \
		| grep -Ev '^(cuda-|nvidia-|triton)' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) $$(grep '^torch==' constraints.txt)
	$(PIP) --editable .
	touch $@

.venv/installed-for-tests: .venv/installed
	$(PIP) --editable '.[test]'
	touch $@

.venv/oldest/installed: Makefile | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --upgrade \
		--target .venv/oldest transformers==5.17.0 huggingface-hub==1.5.0
	touch $@
