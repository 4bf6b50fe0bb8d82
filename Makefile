PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint docs benchmark gpu-check

demo: .venv/installed-package
	$(BIN)/sharpscape demo --out out/demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-docs
	$(BIN)/typer sharpscape.cli.main utils docs --name sharpscape --output docs/options.md
	$(BIN)/zensical build --strict

# DATA is the directory of real datasets that docs/benchmarks.md describes.
benchmark: .venv/installed-benchmarks
	$(BIN)/python -m benchmarks --data "$(DATA)"

# TINY=1 runs a few tests and tiny models, which needs no GPU.
gpu-check: .venv/installed-dev .venv/installed-benchmarks
	$(BIN)/python -m benchmarks.gpu_check --out out/gpu-check.md $(if $(TINY),--tiny)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-package: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
