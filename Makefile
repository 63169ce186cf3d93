PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: setup demo test lint linked imports typecheck bytecode lit pytest bench

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python examples/propagate.py

test: lint imports typecheck lit pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy and import-linter do not follow setuptools' package-dir, so they read the package through a tree of links.
linked:
	rm -rf build/linked && mkdir -p build/linked/kcompile
	cd build/linked/kcompile && ln -s ../../../compiler/* ../../../dialects ../../../backends .

imports: $(READY) linked
	PYTHONPATH=build/linked $(BIN)/lint-imports

typecheck: $(READY) linked
	MYPYPATH=build/linked $(BIN)/mypy -p kcompile

# Tests start many processes, and where Python may not write bytecode each would compile all of the source again.
bytecode: $(READY)
	$(BIN)/python -m compileall -q compiler dialects backends examples

lit: $(READY) bytecode
	PATH="$(CURDIR)/$(BIN):$$PATH" lit --succinct --verbose tests/filecheck

pytest: $(READY) bytecode
	$(BIN)/pytest --quiet --numprocesses=2

# The tests that take minutes or many gigabytes. For example: make test-large ARGS=tests/test_models.py
.PHONY: test-large
test-large: $(READY)
	$(BIN)/pytest --quiet -m large $(ARGS)

.venv/.bench: $(READY)
	$(BIN)/pip install --quiet --editable '.[bench]'
	touch $@

# For example: make bench ARGS="irregular --peers eager --no-backward"
bench: .venv/.bench
	PYTHONPATH=examples $(BIN)/python -m benchmark $(ARGS)

# For example: make bench-compile ARGS="schnet mace"
.PHONY: bench-compile
bench-compile: .venv/.bench
	PYTHONPATH=examples $(BIN)/python -m benchmark.compile_times $(ARGS)

.PHONY: bench-gradients
bench-gradients: .venv/.bench
	PYTHONPATH=examples $(BIN)/python -m benchmark.gradients $(ARGS)

# For example: make train-mace ARGS="--steps 20 --width 32"
.PHONY: train-mace
train-mace: $(READY)
	$(BIN)/python examples/train_mace.py $(ARGS)

# Capture reads bytecode, which changes with each Python. This runs its tests on each of PYTHONS, in a venv of its own.
# An interpreter's own torch is used if it has one. Otherwise TORCH_INDEX may name a package index of CPU builds.
PYTHONS ?= python3.12 python3.13 python3.14
.PHONY: test-pythons
test-pythons:
	@failed=; for python in $(PYTHONS); do \
	  echo "== $$python"; \
	  venv=build/pythons/$$($$python -c 'import platform; print(platform.python_version())') \
	  && $$python -m venv --system-site-packages $$venv \
	  $(if $(TORCH_INDEX),&& $$venv/bin/pip install --quiet --index-url '$(TORCH_INDEX)' torch) \
	  && $$venv/bin/pip install --quiet --editable . e3nn expecttest hypothesis pytest torch_geometric \
	  && $$venv/bin/python -m pytest --quiet tests/python $(ARGS) \
	  || failed="$$failed $$python"; \
	done; [ -z "$$failed" ] || { echo "Failed or missing:$$failed"; exit 1; }

# What a machine with torch, CuPy, llvmlite, pytest and the usual scientific packages still lacks. All are pure Python.
.PHONY: gpu-wheels
gpu-wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --dest .wheels \
	  'xdsl>=0.75,<0.76' immutabledict ordered-set expecttest mace-torch e3nn==0.4.4 ase torch-ema

# For a machine with a GPU and no network, so it installs nothing: it uses .venv if that has a CUDA torch, else $(PYTHON).
# For example: make gpu-check ARGS="launch differential --results=logs"
.PHONY: gpu-check
gpu-check: linked
	python=$(BIN)/python; $$python -c 'import torch; assert torch.version.cuda' 2>/dev/null || python=$(PYTHON); \
	$$python tests/gpu_check.py $(ARGS)

# The differential tests of the CPU's kernels, as ARM code under qemu-user.
.PHONY: test-arm
test-arm: $(READY) linked
	tests/on_arm.sh $(or $(ARGS),--only-targeted tests/test_workloads.py tests/ops/test_indexing.py tests/passes)

# For example: make conformance ARGS="gather scatter --samples 50 --grad"
.PHONY: conformance
conformance: $(READY)
	$(BIN)/python tests/conformance.py $(or $(ARGS),--page docs/ops.md)
