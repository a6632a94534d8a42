PYTHON ?= python$(shell cat .python-version)
LOWEST_PYTHON ?= PYENV_VERSION=3.12 python3.12
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-lowest lint bench lock

run: .venv/runtime
	$(BIN)/isomap serve --demo

# The tests are many small jobs, which BLAS threads only slow down.
ONE_THREAD := OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1
test: .venv/development
	$(ONE_THREAD) $(BIN)/pytest -n auto --maxprocesses 4 $(ARGS)

# Converts, fits and serves on the oldest releases that pyproject.toml allows. The reference
# evaluator of that onnx cannot run a Scan that reads outer values.
SHORT_TESTS := tests/app/web/test_fitting.py \
	tests/app/serving/test_workers.py::test_metrics_are_summed $(addprefix tests/converter/, \
	kernels/test_safety.py graph/test_plain_runtimes.py runtime/test_kneighbors.py \
	test_embedder.py test_stored_formats.py fitting/test_estimator.py reading/test_encoders.py \
	reading/test_predictors.py::test_exported_graph_predicts_in_plain_onnxruntime \
	tables/test_formats.py)
test-lowest: .venv-lowest/installed
	$(ONE_THREAD) .venv-lowest/bin/pytest -p no:cacheprovider -k "not ReferenceEvaluator" $(or $(ARGS),$(SHORT_TESTS))

lint: .venv/development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/development
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ARGS)

LOCK := $(BIN)/uv pip compile pyproject.toml --python-version 3.12 --upgrade --quiet --no-annotate --no-header
lock: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(LOCK) --universal --all-extras -o requirements-dev.lock
	@# Only the tests read its pipelines. Its requirements would hold scikit-learn back.
	printf 'imbalanced-learn\nsklearn-compat\n' | $(LOCK:pyproject.toml=-) --no-deps -o .venv/more.lock
	cat .venv/more.lock >>requirements-dev.lock
	$(LOCK) --universal --extra grpc --extra otel --constraint requirements-dev.lock -o requirements.lock
	$(LOCK) --resolution lowest-direct --only-binary :all: --extra dask --extra grpc --group lowest \
		-o requirements-lowest.lock

$(BIN)/pip:
	$(PYTHON) -m venv .venv

INSTALL := pip install --quiet --no-deps --editable . --requirement
.venv/runtime: pyproject.toml requirements.lock | $(BIN)/pip
	@echo Installing into .venv, which takes a minute
	$(BIN)/$(INSTALL) requirements.lock
	@touch $@

.venv/development: pyproject.toml requirements-dev.lock | $(BIN)/pip
	@echo Installing into .venv, which takes two minutes
	$(BIN)/$(INSTALL) requirements-dev.lock
	@touch $@

.venv-lowest/installed: pyproject.toml requirements-lowest.lock
	$(LOWEST_PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/$(INSTALL) requirements-lowest.lock --no-compile
	@touch $@
