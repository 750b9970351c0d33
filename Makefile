# `make demo` and `make test` set up all they need in .venv. They need Python 3.11 or later and g++.
PYTHON ?= python3
BIN := .venv/bin
UV_VERSION := 0.13.15
UV := $(BIN)/uv pip
# Workers take whole files, since a file's tests share its servers. The longest in estimated_times.json start first.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
NATIVE_SOURCES := $(shell find csrc -type f 2>/dev/null) $(wildcard setup.py CMakeLists.txt)
CXX_FILES := $(shell find csrc tests benchmarks \( -name '*.cpp' -o -name '*.h' -o -name '*.hpp' \) 2>/dev/null)

# Without bytecode, every server process compiles vLLM anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast test-long test-pinned docs drafts formats mooncake nginx compose calibrate performance peers steps mutation lower lint format install lock clean

demo: install $(if $(filter --pd,$(ARGS)),mooncake nginx)
	$(BIN)/vllm-ascend-k3 demo $(ARGS)

# mypy would leave a core idle, so the other one fills Python's bytecode cache meanwhile.
test: install mooncake nginx compose
	$(BIN)/python -c 'import vllm_ascend_k3.deploy.preloaded' >/dev/null 2>&1 & $(MAKE) --no-print-directory lint
	$(PYTEST) $(ARGS)

test-fast: install
	$(PYTEST) -m 'not long and not slow' tests/ut $(ARGS)

# The soak, and the full matrices of features.
test-long: install mooncake nginx compose
	$(BIN)/pytest -m long $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m tests.ascend a3 -m long)
	$(if $(ARGS),,$(BIN)/python -m tests.ascend a5 -m long)

# The mocked NPU on the torch and transformers that vllm-ascend pins. Installs up to 5 GB into build/ascend.
test-pinned: install
	$(BIN)/python -m tests.ascend a3 --pinned $(ARGS)
	$(BIN)/python -m tests.ascend a5 --pinned $(ARGS)

# Rewrites the commands that come from the presets, and builds build/docs.
docs: install
	$(BIN)/python -m docs.generate
	$(BIN)/sphinx-build --fail-on-warning --quiet docs/source build/docs

# Trains the packaged drafts anew.
drafts: install
	$(BIN)/python -m tests.drafts

mooncake: install
	./mooncake_libraries.sh $(BIN)/python

nginx: install
	./get_nginx.sh $(BIN)

compose: install
	./get_compose.sh $(BIN)

# Serves every checkpoint format at TP1, TP2 and EP2, and QuaRot with every draft.
formats: install
	$(BIN)/pytest -m '' tests/e2e/test_formats.py tests/e2e/test_quarot.py $(ARGS)

# Rewrites the tables of cost-model.md and calibration.md. Of msopmodeling only the profiles are read.
calibrate: install
	$(UV) install --python $(BIN)/python --quiet --no-deps --target build/msopmodeling msopmodeling==1.0.9
	$(BIN)/python -m benchmarks.calibration.compare build/msopmodeling

# Takes each synchronisation call out of the kernels in turn. ARGS may name operators.
mutation: install
	$(BIN)/python -m tests.mutation $(ARGS)

# Rewrites the tables and the plot of docs/source/performance.md.
performance: install
	$(UV) install --python $(BIN)/python --quiet --constraints requirements.lock --target build/matplotlib matplotlib==3.11.2
	PYTHONPATH=build/matplotlib $(BIN)/python benchmarks/report.py

# Rewrites the tables of docs/source/against-vllm-ascend.md.
peers: install
	$(BIN)/python benchmarks/peers.py

# Records the launches of `bench step` on the mocked NPU, and rewrites its page. ARGS may name presets.
steps: install
	$(BIN)/python -m tests.step $(ARGS)

# triton-ascend replaces the package `triton`, so it stays out of .venv. ARGS may name operators, and --soc a5.
lower: install
	$(UV) install --python $(BIN)/python --quiet --no-deps --target build/triton-ascend \
		triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11
	PYTHONPATH=build/triton-ascend $(BIN)/python benchmarks/lower_ascend.py $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run -Werror $(CXX_FILES) </dev/null

format: install
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES) </dev/null

install: .venv/.package

# Keeps the pins that still fit pyproject.toml; ARGS=--upgrade moves them.
lock: $(BIN)/uv
	$(UV) compile pyproject.toml --extra cpu --extra dev --python-version 3.11 --universal \
		--custom-compile-command 'make lock' --no-annotate --quiet --output-file requirements.lock $(ARGS)

clean:
	rm -rf .venv build dist *.egg-info

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv==$(UV_VERSION)

.venv/.dependencies: requirements.lock | $(BIN)/uv
	@echo "Installing vLLM and the other pinned packages into .venv (about 9 GB)"
	$(UV) install --python $(BIN)/python --quiet --requirements requirements.lock
	touch $@

# Builds the C++ with the pinned tools. The folders' times show a deleted source.
.venv/.package: .venv/.dependencies pyproject.toml $(NATIVE_SOURCES) $(sort $(dir $(filter csrc/%,$(NATIVE_SOURCES))))
	PATH="$(CURDIR)/$(BIN):$$PATH" $(UV) install --python $(BIN)/python --no-deps --no-build-isolation \
		--reinstall-package vllm-ascend-k3 --editable .
	touch $@
