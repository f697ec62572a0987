# Each target makes its own environment, so a fresh clone needs only Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
KERNELS = scripts/build_kernels.py $(wildcard $(addprefix kvactors/backends/native/src/,*.* */*.*))
CPP = $(filter %.cpp %.h,$(KERNELS) $(wildcard tests/kernels/*.* tests/kernels/*/*.*))
PLATFORMS = manylinux_2_28_x86_64 manylinux_2_28_aarch64 win_amd64 macosx_13_0_arm64

.PHONY: demo test lab lint wheels bench test-kernels test-gpu test-browser test-server test-trained test-processes \
	test-cluster test-export test-templates test-llama-cpp test-large test-wheel test-windows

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

# Needs qemu-user. It repeats the quick tests too, with all cores in one process.
test-kernels: $(VENV)/with-test-kernels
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
test-export: .venv-export/with-test,test-export
	$(BIN)/pytest -m export

# TEMPLATES=folder adds that folder's *.jinja chat templates to the project's own.
test-templates: VENV := .venv-export
test-templates: .venv-export/with-test,test-export
	TEMPLATES="$(TEMPLATES)" $(BIN)/pytest -m templates tests/templates

# Downloads SmolLM3-3B, of 6 GB. CI leaves it out.
test-large: $(VENV)/with-test
	$(BIN)/pytest -m large --timeout 1800

# `pip install .` works where there is no compiler, and the package runs outside the checkout.
test-wheel:
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && cd "$$scratch" && \
	$(PYTHON) -m venv venv && export PATH="$$scratch/venv/bin:$$PATH" && \
	CXX=no-compiler pip install --quiet "$(CURDIR)" && \
	KVACTORS_CACHE=cache kvactors demo --kernels native && python -c "import kvactors.ui"

# The Windows wheel, on Windows' own Python under Wine. tests/windows/with-windows says what that needs.
test-windows: $(VENV)/with-base
	$(MAKE) wheel-win_amd64
	tests/windows/run $(BIN)/python dist/kvactors-*-win_amd64.whl

wheels: $(addprefix wheel-,$(PLATFORMS))

wheel-%: .venv-build/ready
	KVACTORS_TARGET=$* $(subst $(VENV),.venv-build,$(BIN))/hatchling build --target wheel

.venv-build/ready:
	$(PYTHON) -m venv .venv-build
	$(subst $(VENV),.venv-build,$(BIN))/python -m pip install --quiet hatchling ziglang
	touch $@

bench test-llama-cpp: VENV := .venv-bench
bench test-llama-cpp: export CMAKE_ARGS := -DGGML_NATIVE=ON -DLLAVA_BUILD=OFF \
	-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/benchmarks/peers/llama.cmake

bench: .venv-bench/with-bench,export,test
	$(BIN)/python -m benchmarks.peers $(ARGS)

# llama.cpp runs the same GGUF files, as the oracle.
test-llama-cpp: .venv-bench/with-bench,export,test
	$(BIN)/pytest -m llama_cpp

define install
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -e ".$(if $(filter base,$*),,[$*])"
	touch $@
endef

$(VENV)/with-%: pyproject.toml $(KERNELS)
	$(install)

.venv-export/with-%: pyproject.toml $(KERNELS)
	$(install)

.venv-bench/with-%: pyproject.toml $(KERNELS)
	$(install)
