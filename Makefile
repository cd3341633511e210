PYTHON ?= python3
BIN := .venv/bin
# Overrides for the demo recipe, as in: make demo ARGS="seed=1"
ARGS ?=
# Containers often set this, and each of the tests' many processes would then compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-engines test-end-to-end test-others test-slow lint docs lock

setup: .venv/installed

# uv does not read pip's settings, so hand it the two that mirrors depend on.
.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Reprise needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "uv>=0.13,<0.14"
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable ".[dev]" \
		$${PIP_INDEX_URL:+--default-index "$$PIP_INDEX_URL"} $$(for link in $$PIP_FIND_LINKS; do echo "--find-links=$$link"; done)
	@touch $@

demo: setup
	@$(BIN)/reprise run demo $(ARGS)

# Tests of engine code run in the engine environment, the others in the control plane's.
# Two parts at a time, since each leaves a core idle for much of its time.
test: setup
	@$(MAKE) --jobs=2 --output-sync --keep-going --no-print-directory test-others test-engines test-end-to-end

test-engines: setup
	nice $(BIN)/python -m tests.engine_pytest -m "not slow"

test-end-to-end: setup
	$(BIN)/python -m pytest -m "not slow" tests/flows/test_end_to_end.py

test-others: setup
	$(BIN)/python -m pytest -m "not slow" --ignore tests/flows/test_end_to_end.py

# With the others, from which some slow tests go on.
test-slow: setup
	$(BIN)/python -m tests.engine_pytest
	$(BIN)/python -m pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python -m tests.docs.recipe_keys

lock: setup
	echo torch > .venv/not-locked.txt
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --excludes .venv/not-locked.txt \
		--no-header --no-annotate engines/images/specs/cpu.in --output-file engines/images/specs/cpu.txt
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --excludes .venv/not-locked.txt \
		--no-header --no-annotate engines/images/specs/cpu-vllm.in --output-file engines/images/specs/cpu-vllm.txt
	engines/images/specs/lock-ascend.sh $(BIN)/uv
