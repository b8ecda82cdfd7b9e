PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.14
BIN := .venv/bin
# pip, and not uv: with an exact version it takes a CPU build of torch where the machine offers one.
INSTALL := $(BIN)/pip install --quiet --constraint requirements.lock
VLLM_INSTALL := $(BIN)/uv pip install --quiet --python .venv-vllm --no-deps --compile-bytecode
PYTEST := $(BIN)/pytest --numprocesses 2

.PHONY: bytecode install quick-test test test-slow test-soak test-vllm test-floors test-wheel lint bench lock reference

install: .venv/.installed

quick-test: install
	$(BIN)/ablate --quick_test --experiments baseline outcome_only seed=42,43

test: bytecode
	$(PYTEST) -m "not slow"

test-slow: bytecode
	$(PYTEST) -m "slow and not vllm and not soak"

test-soak: bytecode
	$(PYTEST) -m soak

test-vllm: bytecode .venv-vllm/.installed
	.venv-vllm/bin/python -m pytest --numprocesses 2 tests/vllm

# PART=resume runs one file, REHEARSE=1 runs without a GPU, and GPU_PYTHON= names an environment of your own.
.PHONY: test-gpu
test-gpu: $(if $(GPU_PYTHON),,.venv/.installed-dev)
	$(or $(GPU_PYTHON),$(BIN)/python) -m pytest -m gpu tests/gpu$(PART:%=/test_%.py)

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE each would compile the source again.
bytecode: .venv/.installed-dev
	$(BIN)/python -m compileall -q ablate

test-floors: .venv/.installed-dev
	.ci/floors $(OLDEST_PYTHON)

test-wheel: .venv/.installed-dev
	.ci/wheel $(NEWEST_PYTHON)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ARGS="reasoning --trials 1" chooses what is timed; see ARGS=--help.
bench: .venv/.installed-dev $(if $(wildcard .venv-vllm/.installed),,.venv-vllm/.installed)
	$(BIN)/python -m benchmarks.sweep $(ARGS)

reference: install
	$(BIN)/python docs/make_reference.py
	$(BIN)/python docs/make_settings.py

lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements.lock

.venv/.installed: pyproject.toml requirements.lock
	test -d .venv || $(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(INSTALL) --editable ".[dev]"
	touch $@

# A CPU build of vLLM, on top of the packages of .venv, which it leaves as they are.
.venv-vllm/.installed: .venv/.installed-dev $(wildcard tests/vllm/engine/*.*)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-vllm
	$(VLLM_INSTALL) --require-hashes --requirements tests/vllm/engine/vllm.txt
	$(VLLM_INSTALL) --requirements tests/vllm/engine/requirements.txt --editable tests/vllm/engine
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo .venv-vllm/lib/python*/site-packages)/project.pth"
	touch $@
