# Each target makes its own environment, so a fresh clone needs only Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
CPP = $(wildcard $(foreach at,kvactors/backends/native/src tests/kernels,$(at)/*.cpp $(at)/*.h $(at)/*/*.h))

.PHONY: demo test lab lint bench test-kernels test-gpu test-browser test-server test-trained test-processes test-cluster \
	test-export test-templates test-wheel

demo: $(VENV)/with-base
	$(BIN)/kvactors demo

test: $(VENV)/with-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lab: $(VENV)/with-lab
	$(BIN)/jupyter lab notebooks

lint: $(VENV)/with-dev
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs the Debian packages that .ci/run names. It repeats the quick tests too, with all cores in one process.
test-kernels: $(VENV)/with-test
	$(BIN)/pytest -m "" tests/kernels

# OpenVINO's GPU plugin on a stand-in for the device. Needs the Debian packages that .ci/run names.
test-gpu: $(VENV)/with-test
	tests/gpu/with-gpu $(BIN)/pytest -m gpu --timeout 900

# Needs Chromium on PATH.
test-browser: $(VENV)/with-dev
	$(BIN)/pytest -m browser

# Needs Node.js 20 or newer, for Vercel's AI SDK.
test-server: $(VENV)/with-test-server
	npm install --prefix tests/server/vercel --no-package-lock --no-audit --no-fund --silent
	$(BIN)/pytest -m server

# Downloads a model of 700 MB.
test-trained: $(VENV)/with-test
	$(BIN)/pytest -m trained

test-processes: $(VENV)/with-test
	$(BIN)/pytest -m processes

test-cluster: $(VENV)/with-test-server $(VENV)/with-cluster
	$(BIN)/pytest -m cluster

# The export extra brings torch and holds OpenVINO back, so it gets environments of its own.
test-export: VENV := .venv-export
test-export: .venv-export/with-test,export
	$(BIN)/pytest -m export

# TEMPLATES=folder adds that folder's *.jinja chat templates to the project's own.
test-templates: VENV := .venv-export
test-templates: .venv-export/with-test,export
	TEMPLATES="$(TEMPLATES)" $(BIN)/pytest -m templates tests/templates

# The wheel works outside the checkout, with the base dependencies alone, and its kernels compile.
test-wheel:
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && cd "$$scratch" && \
	$(PYTHON) -m venv venv && venv/bin/pip wheel --quiet --no-deps "$(CURDIR)" && \
	venv/bin/pip install --quiet kvactors-*.whl && \
	KVACTORS_CACHE=cache venv/bin/kvactors demo --kernels native && venv/bin/python -c "import kvactors.ui"

bench: VENV := .venv-bench
bench: export CMAKE_ARGS := -DGGML_NATIVE=ON -DLLAVA_BUILD=OFF \
	-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/benchmarks/peers/llama.cmake
bench: .venv-bench/with-bench,export
	$(BIN)/python -m benchmarks.peers $(ARGS)

define install
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -e ".$(if $(filter base,$*),,[$*])"
	touch $@
endef

$(VENV)/with-%: pyproject.toml
	$(install)

.venv-export/with-%: pyproject.toml
	$(install)

.venv-bench/with-%: pyproject.toml
	$(install)
