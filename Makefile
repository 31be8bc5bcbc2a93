# Each target sets up .venv first. It needs Python 3.11 or newer and nothing else.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install -q -p $(BIN)/python -c requirements.lock

# The extra for this machine's accelerator: cuda, cuda12, tpu or none. On a login node, name it.
ACCELERATOR ?= $(shell $(PYTHON) -I amm_jax/runtime/accelerators.py)

.PHONY: install audit test check-device lint lock

install: .venv/installed $(addprefix .venv/with-,$(ACCELERATOR))

audit: install
	$(BIN)/amm-jax audit $(ARGS)

# The benchmark needs PyTorch's build for the same device, which pip takes by default.
check-device: install .venv/with-dev .venv/with-benchmark
	$(BIN)/python scripts/check_device.py $(ARGS)

test: .venv/installed $(addprefix .venv/with-,dev dp gcs onnx tfds torch) lint
	$(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: .venv/installed
	$(BIN)/uv pip compile -q pyproject.toml --universal --python-version 3.11 \
		--extra cuda --extra cuda12 \
		--extra dev --extra dp --extra gcs --extra onnx --extra tfds --extra torch \
		--no-annotate --no-header -o requirements.lock

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q uv

# The package, with the extra that the name ends in.
.venv/with-%: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) -e ".[$*]"
	touch $@

# PyTorch comes through pip, which takes a CPU build wherever its settings offer one
# (PIP_FIND_LINKS, PIP_EXTRA_INDEX_URL). uv then keeps that build.
.venv/with-torch .venv/with-benchmark: .venv/torch
.venv/torch: requirements.lock | $(BIN)/uv
	$(BIN)/python -m pip install -q --no-deps -c requirements.lock torch
	touch $@

.venv/installed: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --compile-bytecode -e .
	touch $@
