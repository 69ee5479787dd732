PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test test-all test-gpu check-export lint notebooks pytest export bench

demo: $(VENV)/.installed
	researchkit demo --out runs/demo

test: check-export lint notebooks pytest

test-all: test
	pytest -m "slow and not gpu"

test-gpu: $(VENV)/.installed-dev
	pytest -m gpu

bench: $(VENV)/.installed
	python benchmarks/engine_overhead.py

export: $(VENV)/.installed-dev
	ruff format -q .
	nbdev_clean
	nbdev_export

# Exports a copy from scratch, so that orphaned modules show up and the working tree is left alone.
check-export: $(VENV)/.installed-dev
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -RP nbs settings.ini _quarto.yml "$$copy" && \
	(cd "$$copy" && nbdev_clean && nbdev_export) && \
	diff -r -x __pycache__ researchkit "$$copy/researchkit" && \
	diff -rq -x .ipynb_checkpoints nbs "$$copy/nbs" || \
	{ echo "researchkit/ or nbs/ is stale: run 'make export' and delete modules that have no notebook"; exit 1; }

lint: $(VENV)/.installed-dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports --no-logo

notebooks: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 nbdev_test --n_workers 2

pytest: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 pytest -n 2 --dist loadscope -m "not slow and not gpu"

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: settings.ini setup.py | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-dev: settings.ini setup.py | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e ".[dev]"
	touch $@ $(VENV)/.installed
