PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# The networks are too small to gain much from threads, so each core runs its own tests. `check-gpu` is for a GPU.
PYTEST := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test lint test-quick test-slow docs bench check-gpu install

# The preset's 2,000 steps gain only 0.001 nats more.
demo: $(INSTALLED)
	$(BIN)/vcc fit --trainer.max_steps 750

test: lint docs test-quick

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-quick: $(INSTALLED)
	$(PYTEST)

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

# PARTS may name some of those in benchmarks/__main__.py.
bench: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[benchmarks]'
	$(BIN)/python -m benchmarks $(PARTS)

check-gpu: $(INSTALLED)
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit(f'torch {torch.__version__} sees no CUDA device')"
	$(BIN)/pytest tests/modules/test_gpu.py -rs
	$(BIN)/python -m benchmarks.gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
