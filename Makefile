PYTHON ?= python3
VENV := .venv
PEERS := .venv-peers
BIN := $(VENV)/bin
POSTERIORDB ?= ../shared/posteriordb
UCI ?= ../shared/uci

export TF_CPP_MIN_LOG_LEVEL ?= 3
export TF_ENABLE_ONEDNN_OPTS ?= 0

.PHONY: demo test lint notebooks install-check reference bench bench-gpu uci calibration api-docs

$(VENV)/.installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The peers have an environment of their own, free of TensorFlow's version bounds.
$(PEERS)/.installed:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet blackjax numpyro nutpie pymc
	touch $@

demo: $(VENV)/.installed
	$(BIN)/python -m tfbayes

test: $(VENV)/.installed
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.installed
	$(BIN)/python -m benchmarks.reference $(POSTERIORDB)

bench: $(VENV)/.installed $(PEERS)/.installed
	$(BIN)/python -m benchmarks.core
	$(BIN)/python -m benchmarks.samplers $(POSTERIORDB)
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.workers

bench-gpu: $(VENV)/.installed $(PEERS)/.installed
	$(BIN)/python -m benchmarks.gpu

uci: $(VENV)/.installed
	$(BIN)/python -m benchmarks.uci $(UCI)

calibration: $(VENV)/.installed
	$(BIN)/python -m benchmarks.calibration
