PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
CHECK_PYTHON := -c 'import sys; sys.exit(sys.version_info < (3, 15))'
# Only the tests of older Spark versions use it.
export JAVA_17_HOME ?= $(firstword $(wildcard /usr/lib/jvm/*-17-*))

.PHONY: run bench dist test test-nightly test-cluster test-extras lint docs lock

run: $(INSTALLED)  ## the whole job on data/; pass flags with ARGS="..."
	@$(BIN)/recsys-spark run-all $(ARGS)

bench: $(INSTALLED)  ## beside pandas, plain Spark and DuckDB; ARGS="--help" lists smaller loads
	$(PIP_INSTALL) --editable '.[bench]'
	$(BIN)/python scripts/bench/run.py $(ARGS)

dist: $(INSTALLED)  ## for clusters without the checkout or internet
	scripts/build_dist.sh

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-nightly: $(INSTALLED) .spark41/.installed  ## slow tests, and whole jobs: killed, gated, on S3, on Spark 4.1
	$(BIN)/pytest -m nightly --numprocesses 2 --dist loadgroup $(ARGS)

test-cluster: $(INSTALLED)  ## spark-submit on a standalone cluster, against local mode
	$(BIN)/pytest -m 'cluster and not extras' tests/cluster $(ARGS)

test-extras: $(INSTALLED) .venv-spark35/.installed  ## PyTorch models, Spark NLP and SynapseML
	$(PIP_INSTALL) --only-deps '.[neural,transformer,spark-nlp,synapseml]'
	$(BIN)/pytest -m extras $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)  ## the settings page
	$(BIN)/python scripts/generate_settings_page.py

lock:  ## needs uv
	uv pip compile setup.py --all-extras --python-version 3.15 --python-platform x86_64-manylinux_2_28 \
		--no-header --no-annotate --output-file constraints.txt

$(INSTALLED): setup.py constraints.txt
	@$(BIN)/python $(CHECK_PYTHON) 2>/dev/null || { \
		$(PYTHON) $(CHECK_PYTHON) || { \
			echo "recsys-spark needs Python 3.15 or later. Run: make PYTHON=python3.15" >&2; exit 2; }; \
		$(PYTHON) -m venv --clear .venv; }
	$(PIP_INSTALL) --editable '.[dev]'
	@touch $@

.spark41/.installed: | $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --target .spark41 pyspark==4.1.4
	@touch $@

.venv-spark35/.installed: tests/backends/requirements.txt | $(INSTALLED)
	$(BIN)/python -m venv --clear .venv-spark35
	.venv-spark35/bin/python -m pip install --quiet --requirement $<
	@touch $@
