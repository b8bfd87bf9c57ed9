PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# The networks are too small to gain much from threads, so each core runs its own tests.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow docs bench install

demo: $(INSTALLED)
	$(BIN)/vcc fit

test: $(INSTALLED) docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(PYTEST)

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

# PARTS may name some of: solver pragmatics training commands growth vae messages
bench: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[benchmarks]'
	$(BIN)/python -m benchmarks $(PARTS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
