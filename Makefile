# Each target sets up what it needs in .venv. Only python3, 3.11 or newer, must be installed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# More requirements for a new environment, such as PINS=jax==0.10.2.
PINS ?=
# The tests that `make test` runs, such as MARKS=pretrained.
MARKS ?= not long and not pretrained
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
PIP_INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
UV_INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
WANTED = --editable ".[$*$(CUDA)]" $(PINS)
# uv installs no bytecode. If Python wrote none either, every import of JAX would take three times as long.
unexport PYTHONDONTWRITEBYTECODE

# JAX's CUDA build where there is an NVIDIA card. CUDA 13 needs driver 580 and compute capability 7.5.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && $$1 + 0 > 0 { print (($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? ",cuda13" : ",cuda12") }')

.PHONY: demo test test-long test-alone lint docs notebooks clean

demo: $(VENV)/examples.installed
	$(BIN)/python examples/train_digits.py

test: $(VENV)/dev.installed
	$(PYTEST) -m "$(MARKS)"

# Every case of every sweep. It is meant for a machine with a GPU and many cores.
test-long: $(VENV)/dev.installed
	JCONV_LONG_TESTS=1 JCONV_OPTIMISED_TESTS=1 $(PYTEST) -m "not pretrained"

# Each test file that downloads nothing, as a program of its own.
# With TEST_TOTAL_SHARDS=n TEST_SHARD_INDEX=0, every nth test of it.
test-alone: $(VENV)/dev.installed
	find tests -name '*_test.py' ! -name pretrained_test.py | sort | xargs -n 1 -P 2 \
		sh -c 'log=$$($(BIN)/python "$$0" 2>&1) && echo "ok $$0" || { printf "%s\nFAILED %s\n" "$$log" "$$0"; exit 1; }'

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

# Builds the manual as a site, in build/site. A broken link or a docstring that does not parse fails it.
docs: $(VENV)/dev.installed
	$(BIN)/mkdocs build --strict

# Runs the notebooks and stores their outputs in them, or in copies in the folder COPIES.
notebooks: $(VENV)/notebooks.installed
	$(BIN)/python -m tools.notebooks $(if $(COPIES),--out=$(COPIES))

clean:
	rm -rf $(VENV) .jax_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jconv needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# uv takes seconds where pip takes minutes. It does not read pip's settings, so behind a mirror pip may be needed.
$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	@echo "Installing jconv[$*$(CUDA)] into $(VENV). This happens once."
	@{ $(PIP_INSTALL) uv && $(UV_INSTALL) $(WANTED); } || $(PIP_INSTALL) $(WANTED)
	@touch $@
