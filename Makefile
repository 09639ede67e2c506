PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo quick test test-matrix test-oldest test-newest test-gpu lint wheel docs site soak bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: install
	$(BIN)/accelerate launch recipes/pretrain.py

quick: install
	$(BIN)/pytest -n 2 --dist worksteal --quick

test: install
	$(BIN)/pytest -n 2 --dist worksteal -m "not soak and not matrix"

test-matrix: install
	$(BIN)/pytest -n 2 --dist worksteal -m "matrix and not soak"

# VENV names the environment's folder, and TORCH another version of torch.
test-oldest test-newest: test-%:
	PYTHON=$(PYTHON) bash tests/check_versions.sh $* $(or $(VENV),.venv-$*) $(TORCH)

test-gpu:
	$(PYTHON) -m tests.gpu $(PART) $(if $(DEVICE),--device $(DEVICE)) $(if $(LIMIT),--seconds $(LIMIT))

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: install
	PYTHON=$(PYTHON) bash tests/check_install.sh wheel

docs: install
	$(BIN)/python docs/generate.py

site: install
	$(BIN)/mkdocs build

soak: install
	$(BIN)/pytest -m soak -s

# pruning, teacher, unlabelled, hidden or on-policy. docs/reference/results.md has their results.
compare-%: install
	$(BIN)/python -m benchmarks.comparisons $* $(if $(DATA),--data "$(DATA)")

bench: install
	$(if $(DATA),,$(error Name the data's folder: make bench DATA=DIR. docs/reference/performance.md says what it holds))
	$(BIN)/pip install --quiet -c constraints.txt -e ".[bench]"
	$(BIN)/python benchmarks/speed.py $(DATA)
	$(BIN)/python benchmarks/save_pause.py
	$(BIN)/python benchmarks/parallel.py
	$(BIN)/python benchmarks/startup.py $(DATA)/gsm8k.jsonl
	$(BIN)/python benchmarks/conversations.py $(DATA)/gsm8k.jsonl
