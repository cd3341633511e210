# docs/development/testing.md describes the targets.
PYTHON ?= python3
BIN := .venv/bin
# Overrides for the demo or the device check, as in: make demo ARGS="seed=1"
ARGS ?=
# Repeats an order of the tests, as in: make test SEED=1234
SEED ?=
SHUFFLE := $(if $(SEED),--randomly-seed=$(SEED))
PYTEST := $(BIN)/python -m pytest $(SHUFFLE)
ENGINE_PYTEST := $(BIN)/python -m tests.engine_pytest $(SHUFFLE)
SIDE_BY_SIDE := --output-sync --keep-going --no-print-directory
END_TO_END := tests/flows/test_end_to_end.py
TEST_PARTS := test-end-to-end test-jobs test-others test-engines
# Containers often set this, and each of the tests' many processes would then compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo device-check check ci lint test test-pure $(TEST_PARTS) test-slow docs lock vendor-check

setup: .venv/installed

# uv does not read pip's settings, so hand it the two that mirrors depend on.
.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Reprise needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "uv>=0.13,<0.14"
	UV_COMPILE_BYTECODE=$${UV_COMPILE_BYTECODE:-1} $(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[dev]" \
		$${PIP_INDEX_URL:+--default-index "$$PIP_INDEX_URL"} $$(for link in $$PIP_FIND_LINKS; do echo "--find-links=$$link"; done)
	@touch $@

demo: setup
	@$(BIN)/reprise run demo $(ARGS)

device-check: setup
	@$(BIN)/reprise device-check $(ARGS)

check: setup
	@$(MAKE) --jobs=2 $(SIDE_BY_SIDE) lint test-pure

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-pure: setup
	$(PYTEST) -m "not integration and not slow" --numprocesses=auto --maxprocesses=8 --dist=loadfile

# All parts at once, since each leaves a core idle while it waits for servers.
test: setup
	@$(MAKE) --jobs=4 $(SIDE_BY_SIDE) $(TEST_PARTS)

# Lint runs while the first part installs the engine environment.
ci: setup
	@$(MAKE) --jobs=4 $(SIDE_BY_SIDE) lint $(TEST_PARTS)

# This part cannot be divided, so the others give way to it.
test-end-to-end: setup
	$(PYTEST) -m "not slow" $(END_TO_END)

test-jobs: setup
	nice -n 5 $(PYTEST) -m "not slow" tests/engines

test-others: setup
	nice -n 5 $(PYTEST) -m "not slow" --ignore=tests/engines --ignore=$(END_TO_END)

test-engines: setup
	nice -n 5 $(ENGINE_PYTEST) -m "not slow"

test-slow: setup
	$(ENGINE_PYTEST) -m slow
	$(PYTEST) -m slow

docs: setup
	$(BIN)/python -m tests.docs.reference
	$(BIN)/mkdocs build

# As in: make vendor-check ARGS="910b-megatron-sglang ../MindSpeed ../sgl-kernel-npu"
vendor-check: setup
	$(BIN)/python -m tests.vendor_check $(ARGS)

lock: setup
	engines/images/specs/lock.sh $(BIN)/uv
