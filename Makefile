PYTHON_VERSION := $(shell cat .python-version)
# The first interpreter of that version among: PYTHON if set; else PATH, then uv's and pyenv's.
CANDIDATES = $(or $(PYTHON),python$(PYTHON_VERSION) python3 \
	"$$(uv python find --system $(PYTHON_VERSION))" "$$(pyenv prefix $(PYTHON_VERSION))/bin/python")
PRINT_PATH := import os, sys; sys.version.startswith("$(PYTHON_VERSION).") or sys.exit(1); \
	print(os.path.realpath(sys.executable))
INTERPRETER = $(or \
	$(shell { for python in $(CANDIDATES); do "$$python" -c '$(PRINT_PATH)' && break; done; } 2>/dev/null),\
	$(error treecensus needs Python $(PYTHON_VERSION): run `uv python install $(PYTHON_VERSION)`, or install it from python.org and pass PYTHON=/path/to/python))
CONDA ?= micromamba
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps
# Each worker takes up to 3 GB, and threads of its own.
PARALLEL ?= --numprocesses 2 --dist loadfile
# The workers share the cores, so idle OpenMP and BLAS threads must not spin.
test test-stack: export OMP_WAIT_POLICY = PASSIVE
test test-stack: export OPENBLAS_NUM_THREADS = 1

.PHONY: install demo test test-wheel tools test-stack test-cluster lint workflows benchmark lock

install: .venv/installed

demo: .venv/installed
	$(BIN)/treecensus demo

test: .venv/installed-dev
	$(BIN)/pytest $(PARALLEL)

test-wheel: .venv/installed
	.ci/wheel $(BIN)/python

tools: .tools/installed

WITH_TOOLS := PATH="$(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$$PATH"
test-stack: .venv/installed-dev .tools/installed
	$(WITH_TOOLS) pytest $(PARALLEL) tests/stack

# Uses the cluster of KUBECONFIG. VALUES is a file of chart values that names your images.
test-cluster: .venv/installed-dev .tools/installed
	$(WITH_TOOLS) TREECENSUS_CHART_VALUES="$(VALUES)" pytest tests/cluster

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

workflows: .venv/installed
	$(BIN)/python -m treecensus.runners.argo.generate workflows

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks

# Keeps the locked versions unless given LOCK=--upgrade.
COMPILE := $(BIN)/uv pip compile pyproject.toml --universal --python-version $(PYTHON_VERSION) \
	--no-header --no-annotate --quiet $(LOCK)
lock: .venv/created
	$(COMPILE) --extra dev --output-file requirements-dev.lock
	$(COMPILE) --constraint requirements-dev.lock --output-file requirements.lock

.venv/created: .python-version
	"$(INTERPRETER)" -m venv --clear .venv
	$(BIN)/pip install --quiet uv==0.14.1
	touch $@

.venv/installed: .venv/created pyproject.toml requirements.lock
	$(INSTALL) --requirement requirements.lock --editable .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.lock
	$(INSTALL) --requirement requirements-dev.lock
	touch $@

.tools/installed: infra/local/environment.yml
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/.tools" --file $<
	touch $@
