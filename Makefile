# Each target sets up a virtual environment first, so Python and pip are all that is needed.
PYTHON ?= python$(shell cat .python-version)
OLDEST_PYTHON ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check

# With an NVIDIA driver, JAX's GPU build and the kernel executor are installed too.
EXTRAS ?= $(if $(shell command -v nvidia-smi),[cuda])

.PHONY: demo test test-slow test-oldest lint experiments benchmarks gpu notebooks docs

demo: $(VENV)/.base
	$(BIN)/fhjax sweep slippery-maze fhq --horizon 8 16 32 48 --step-size 0.1 0.3 0.5 0.7 \
		--seeds 100 --episodes 100 --out runs/demo

test: $(VENV)/.test
	$(PYTEST) -m "not slow" --doctest-modules fhjax tests

test-slow: $(VENV)/.test
	$(PYTEST) -m slow

# The Python and JAX of GPU images: every module imports, and the tests of what differs there pass.
test-oldest: $(VENV)-oldest/.test
	$(VENV)-oldest/bin/pytest --numprocesses 2 --dist worksteal -m "not slow" tests/test_imports.py \
		$(addprefix tests/,cli core envs execution learners logs loop optimizers sweeps values)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

experiments: $(VENV)/.experiments
	$(BIN)/python -m experiments

benchmarks: $(VENV)/.box2d $(VENV)/.bench
	$(BIN)/python -m benchmarks

gpu: $(VENV)/.test $(VENV)/.gpu-bench
	$(BIN)/python -m benchmarks.gpu

notebooks: $(VENV)/.notebooks
	$(BIN)/jupyter-nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False \
		notebooks/*.ipynb

# The API reference, and the figure that the README's Python draws.
docs: $(VENV)/.docs
	$(BIN)/python docs/build_api.py
	awk '/^```/ { keep = /python/; next } keep' README.md | (cd docs && $(abspath $(BIN))/python -)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable ".$(EXTRAS)"
	touch $@

$(addprefix $(VENV)/.,test lint bench gpu-bench experiments notebooks docs): $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --editable ".[$*]"
	touch $@

$(VENV)-oldest/.test: pyproject.toml
	$(OLDEST_PYTHON) -m venv $(VENV)-oldest
	$(VENV)-oldest/bin/pip install --quiet --editable ".[test,oldest]"
	touch $@

# Box2D has no wheel. It needs a C++ compiler, and SWIG, which an isolated build cannot see.
$(VENV)/.box2d: $(VENV)/.base
	$(INSTALL) setuptools swig
	PATH="$(abspath $(BIN)):$$PATH" $(INSTALL) --no-build-isolation box2d-py
	touch $@
