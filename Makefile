PYTHON ?= python3
BIN := .venv/bin

DATA ?= $(PUREFIT_DATA)
TORCH ?= newest
OLDEST ?= build/oldest
# Between them they use every dependency. Some others compare with packages that need newer ones.
OLDEST_TESTS := tests/checkpoint tests/data/test_kinds.py tests/loop/hooks \
	tests/cli tests/test_tree.py tests/translation/corpus/test_cache.py \
	tests/translation/search/test_decoding.py \
	$(addprefix tests/translation/test_,export.py scores.py tokenizer.py)

.PHONY: demo test test-oldest test-torch lint api bench bench-gpu

demo: .venv/.demo
	$(BIN)/python experiments/digits.py

# Two processes share the cores, so torch's idle threads must sleep and not spin.
test: .venv/.dev
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# The tests on the lower bounds in pyproject.toml, but for torch's. These packages hide those in .venv,
# whose pytest plugins may then not load.
test-oldest: .venv/.dev
	$(BIN)/pip install --upgrade --target $(OLDEST) \
		$$(sed -nE 's/.*"([a-z0-9_-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml | grep -vE '^(hatchling|torch)=')
	PYTHONPATH=$(abspath $(OLDEST)) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/python -m pytest -m "not inductor" $(or $(TESTS),$(OLDEST_TESTS))

# The tests on another release of torch, which hides the one in .venv. Delete its folder to fetch it again.
test-torch: .venv/.dev build/torch-$(TORCH)/.installed
	PYTHONPATH=$(abspath build/torch-$(TORCH)) OMP_WAIT_POLICY=passive \
		$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(TESTS)

build/torch-%/.installed: | .venv/.dev
	$(BIN)/pip install --quiet --upgrade --target $(@D) $(if $(filter newest,$*),torch,torch==$*)
	touch $@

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
