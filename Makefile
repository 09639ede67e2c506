PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-gpu lint soak bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: install
	$(BIN)/accelerate launch recipes/pretrain.py

test: install
	$(BIN)/pytest -n 2 --dist worksteal

test-gpu: install
	$(BIN)/pytest --gpu tests/test_gpu.py tests/tasks

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

soak: install
	$(BIN)/pytest -m soak -s

bench: install
	$(BIN)/python benchmarks/pretrain.py
	$(BIN)/python benchmarks/save_pause.py
