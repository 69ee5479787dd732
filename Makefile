PYTHON ?= python3
VENV ?= .venv
LOWEST ?= $(VENV)-lowest
export PATH := $(abspath $(VENV))/bin:$(PATH):$(abspath .tools)/bin

.PHONY: demo test test-all test-lowest test-gpu gpu check-export lint notebooks pytest export bench quarto readme docs

demo: $(VENV)/.installed
	researchkit demo --out runs/demo

test: check-export lint notebooks pytest

test-all: NOTEBOOK_FLAGS = slow
test-all: test docs test-lowest
	OMP_NUM_THREADS=1 pytest -n 2 --dist worksteal -m "slow and not gpu" -rP
	@before=$$(cat README.md) && nbdev_readme && test "$$before" = "$$(cat README.md)" || \
	{ echo "README.md was stale and has been made anew"; exit 1; }

# The quick tests, with every package that settings.ini gives a floor at exactly that floor.
test-lowest: $(LOWEST)/.installed
	PATH="$(abspath $(LOWEST))/bin:$$PATH" OMP_NUM_THREADS=1 pytest -n 2 --dist loadscope -m "not slow and not gpu"

test-gpu: $(VENV)/.installed-dev
	pytest -m gpu

gpu: $(VENV)/.installed-dev
	benchmarks/on_gpu.sh

bench: $(VENV)/.installed-bench
	python benchmarks/engine_overhead.py
	python benchmarks/engine_overhead.py --processes 2
	python benchmarks/peer_networks.py
	python benchmarks/fixed_costs.py
	python benchmarks/scale.py
	python benchmarks/epoch_plan.py
	python benchmarks/encoder_head.py
	python benchmarks/encoder_batch_bytes.py
	python benchmarks/groupdiff_cache.py
	python benchmarks/views_speed.py
	python benchmarks/grasp_geometry.py
	python benchmarks/motion_speed.py
	python benchmarks/explorers.py
	python benchmarks/image_loading.py
	python benchmarks/video_loading.py
	python benchmarks/video_preparation.py
	python benchmarks/whole_steps.py --profile

readme: $(VENV)/.installed-dev quarto
	nbdev_readme

docs: $(VENV)/.installed-dev quarto
	nbdev_docs

# Without a quarto on the PATH, nbdev would try to install one with sudo.
quarto:
	@command -v quarto >/dev/null || { \
	command -v micromamba >/dev/null || { echo "install Quarto (quarto.org) or micromamba first"; exit 1; }; \
	micromamba create -q -y -p "$(abspath .tools)/quarto" -c conda-forge quarto && mkdir -p .tools/bin && \
	printf '#!/bin/sh\nexec micromamba run -p "%s" quarto "$$@"\n' "$(abspath .tools)/quarto" > .tools/bin/quarto && \
	chmod +x .tools/bin/quarto; }

export: $(VENV)/.installed-dev
	ruff format -q .
	nbdev_clean
	nbdev_export

# Exports a copy from scratch, so that orphaned modules show up and the working tree is left alone.
check-export: $(VENV)/.installed-dev
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -RP nbs settings.ini _quarto.yml "$$copy" && \
	(cd "$$copy" && nbdev_clean && nbdev_export) && \
	diff -r -x __pycache__ -x static researchkit "$$copy/researchkit" && \
	diff -rq -x .ipynb_checkpoints nbs "$$copy/nbs" || \
	{ echo "researchkit/ or nbs/ is stale: run 'make export' and delete modules that have no notebook"; exit 1; }

lint: $(VENV)/.installed-dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports --no-logo

notebooks: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 nbdev_test --n_workers 2 --flags "$(NOTEBOOK_FLAGS)"

pytest: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 pytest -n 2 --dist loadscope -m "not slow and not gpu"

$(VENV)/bin/python:
	$(PYTHON) -m venv --upgrade-deps $(VENV)

# Most of what is installed is never imported, and compiling all of it takes minutes. The rest must be compiled
# once, on its first import, and not again by every process.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)/.installed: settings.ini setup.py | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q --no-compile -e .
	touch $@

$(VENV)/.installed-dev: settings.ini setup.py | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q --no-compile -e ".[dev]"
	touch $@ $(VENV)/.installed

$(VENV)/.installed-bench: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pip install -q --no-compile -e ".[dev,bench]"
	touch $@

$(LOWEST)/.installed: settings.ini setup.py
	$(PYTHON) -m venv --upgrade-deps $(LOWEST)
	grep -o '[A-Za-z0-9_-]*>=[0-9.]*' settings.ini | sed 's/>=/==/' > $(LOWEST)/floors.txt
	$(LOWEST)/bin/python -m pip install -q --no-compile -c $(LOWEST)/floors.txt -e ".[dev]"
	touch $@
