PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-s3 test-long fuzz lint bench

demo: .venv/core
	$(BIN)/python examples/demo.py

test: .venv/dev
	$(BIN)/pytest

# The S3 tests again, against MinIO. Takes `minio` from PATH, or from conda-forge with micromamba.
test-s3: .venv/dev
	command -v minio >/dev/null || test -x .venv/minio/bin/minio || \
		micromamba create -y -q -p $(CURDIR)/.venv/minio -c conda-forge minio-server
	PATH="$$PATH:$(CURDIR)/.venv/minio/bin" RLFEED_TEST_S3=minio $(BIN)/pytest -m s3

# 200 kills instead of a dozen, and ten times the Hypothesis examples.
test-long: .venv/dev
	RLFEED_TEST_LONG=1 $(BIN)/pytest --timeout=3600

fuzz: .venv/dev
	$(BIN)/pip install -q atheris
	$(BIN)/python -m tests.support.fuzz $(SECONDS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench .venv-d3rlpy/ready
	$(BIN)/python -m benchmarks $(SUITES)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/dev .venv/bench: .venv/%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$*]"
	touch $@ .venv/core

# d3rlpy pins another Gymnasium than RLlib does.
.venv-d3rlpy/ready:
	$(PYTHON) -m venv .venv-d3rlpy
	.venv-d3rlpy/bin/pip install -q torch==2.13.0 d3rlpy
	touch $@
