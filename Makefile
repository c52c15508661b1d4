PYTHON ?= python3
DEVICE ?= 0
BIN = .venv/bin
# Each process has one thread, or their threads would wait for each other's cores.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-all lint gpu-bundle gpu

demo: .venv/installed
	$(BIN)/detlab demo

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-all: test
	$(PYTEST) -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs/settings.md: detlab/cfg/settings.py detlab/cfg/loss.py .venv/installed
	$(BIN)/python docs/settings_page.py

# Packs what `make gpu` needs into build/gpu-bundle, which can be copied to a machine with no network.
gpu-bundle: .venv/installed-dev
	$(BIN)/python benchmarks/gpu.py bundle $(DETLAB_TEST_DATA)

# Downloads nothing. STAGES chooses among those of benchmarks/gpu.py, and DEVICE=cpu rehearses them.
gpu:
	$(PYTHON) benchmarks/gpu.py run $(STAGES) --device $(DEVICE)

$(BIN)/python:
	$(PYTHON) -c "import sys; sys.exit(None if sys.version_info >= (3, 11) else 'detlab needs Python 3.11 or later. Try: make PYTHON=python3.12')"
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
