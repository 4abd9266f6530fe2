# Each target works alone on a fresh clone: it makes .venv first.
PYTHON ?= python3
BIN := .venv/bin
# Most of what torch installs is never imported, so Python compiles and keeps only what is.
INSTALL := $(BIN)/pip install -q --no-compile -e
# The release that the tests are run with.
TORCH ?= torch==2.13.0
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint api

demo: .venv/ready
	$(BIN)/python examples/gemm.py

test: .venv/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses=8 --dist=worksteal $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --config-file= --check-untyped-defs --follow-imports=silent --ignore-missing-imports \
		examples/*.py examples/tutorial/*.py
	$(BIN)/lint-imports
	$(BIN)/python docs/make_api.py --check
	$(BIN)/mkdocs build --strict -q

api:
	$(PYTHON) docs/make_api.py

.venv/ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("cktile_jit needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	@touch $@

# A recent pip resolves these twice as fast, but passes on setuptools' remarks on editable installs.
.venv/has-%: .venv/ready
	$(BIN)/pip install -q --upgrade pip
	PYTHONWARNINGS="ignore:Editable installation" $(INSTALL) ".[$*]" "$(TORCH)"
	@touch $@
