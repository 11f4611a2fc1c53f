PYTHON ?= python3
BIN := .venv/bin

DATA ?= $(PUREFIT_DATA)

.PHONY: demo test lint api bench bench-gpu

demo: .venv/.demo
	$(BIN)/python experiments/digits.py

# Two processes share the cores, so torch's idle threads must sleep and not spin.
test: .venv/.dev
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

api: .venv/.dev
	$(BIN)/python docs/build_api.py

bench: .venv/.bench
	$(BIN)/python -m benchmarks.peers --data $(or $(DATA),$(error name the corpora's folder: make bench DATA=...)) $(FLAGS)

# Flax needs jax's CUDA build.
bench-gpu: .venv/.dev .venv/.bench
	$(BIN)/python -m pytest -m gpu --numprocesses 4
	$(MAKE) bench FLAGS="--device cuda --no-compile-times $(FLAGS)"

# One stamp for each extra, so that the demo does not wait for the test tools.
.venv/.%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[$*]"
	touch $@
