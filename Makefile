PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-on-ray test-in-process test-proof test-gpu test-slow lint bench

demo: .venv/.installed
	$(BIN)/arcray demo

# Tests on Ray spend much of their time waiting, so the others run beside them.
ON_RAY := tests/ray_jobs tests/test_docs.py

test: .venv/.installed
	$(MAKE) --jobs=2 --keep-going --no-print-directory test-on-ray test-in-process test-proof

test-on-ray: .venv/.installed
	$(BIN)/pytest -q $(ON_RAY)

test-in-process: .venv/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q $(addprefix --ignore=,$(ON_RAY))

# The script of test-gpu, on CPUs and at tiny sizes.
test-proof: .venv/.installed
	$(BIN)/python -m benchmarks.proof --tiny --out runs/test-proof

test-gpu: .venv/.installed
	$(BIN)/python -m benchmarks.proof

test-slow: .venv/.installed
	$(BIN)/pytest -m slow

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	.ci/typecheck

bench: .venv/.installed
	$(BIN)/python -m benchmarks

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
