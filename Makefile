PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test lint gpu

demo: .venv/installed
	$(BIN)/detlab demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs and downloads nothing: $(PYTHON) must have detlab's dependencies, pytest, hypothesis and the peer.
gpu: export PYTHONPATH := $(CURDIR):$(PYTHONPATH)
gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'PyTorch finds no GPU.')"
	$(PYTHON) -m pytest -m gpu tests/training/test_gpu.py
	$(PYTHON) benchmarks/training.py throughput --out runs/gpu-benchmark $(if $(DATA),--data $(DATA)) \
		--images 4096 --device 0 --imgsz 640 --batch 128 --repeats 1

$(BIN)/python:
	$(PYTHON) -c "import sys; sys.exit(None if sys.version_info >= (3, 11) else 'detlab needs Python 3.11 or later. Try: make PYTHON=python3.12')"
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
