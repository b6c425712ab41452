PYTHON ?= python3
BIN := .venv/bin
# Named first and again with every install, so that pip never swaps it for another build.
TORCH := torch==2.13.0

.PHONY: demo test test-full lint bench

demo: .venv/llm.installed
	$(BIN)/tegula generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --quantize q4_0

test: lint
	$(BIN)/pytest -n 2

test-full: lint
	$(BIN)/pytest -n 2 --full

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.installed
	$(BIN)/tegula bench targets

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/llm.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[llm]'
	touch $@

.venv/dev.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@
