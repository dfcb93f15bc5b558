# Needs Python 3.11 or later, make and a C++ compiler. Everything else goes into .venv and build.
PYTHON ?= python3
VENV ?= .venv
WERROR ?= OFF
BAZEL ?= bazel
# Further requirements for a new environment, such as jax==0.10.2.
PINS ?=
# The CUDA major version that the driver supports, if there is a driver.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet
WHEELS := build/wheels
LINUX := $(filter Linux,$(shell uname -s))
CPP := $(shell find ffi jax_cudnn_fmha tests -name '*.cc' -o -name '*.h' -o -name '*.cuh')
comma := ,
GPU_EXTRA := $(if $(CUDA),$(comma)cuda$(if $(filter 12,$(CUDA)),12,13))
LISTED = $(BIN)/python -c "import tomllib; \
  print(*tomllib.load(open('pyproject.toml', 'rb'))['$(1)']['$(2)'], sep='\n')"
BUILD_REQUIRES = $(call LISTED,build-system,requires)
# Without a GPU, real cuDNN releases still check every graph description, CUDA 12's NVRTC compiles
# the kernels too, and JAX's CUDA plugin compiles whole programs.
CHECKER := $(if $(LINUX),$(if $(CUDA),,$(WHEELS)/cudnn-9.19 $(WHEELS)/nvrtc-12 cuda-plugin))

.PHONY: demo test test-slow test-gpu test-portable test-emulated test-routes test-nvrtc test-install bazel lint format sanitize benchmark install cuda-plugin clean

demo: install
	$(BIN)/python examples/train_gpt.py $(ARGS)

PYTEST = $(BIN)/python -m pytest -n auto --maxprocesses=16 --dist worksteal $(if $(CHECKER),--cudnn-wheels=$(WHEELS))

GPU_TESTS = tests/api tests/backends/flash tests/backends/cudnn tests/backends/test_other_gpus.py tests/runtime \
  tests/ops/test_transforms.py tests/ops/test_processes.py tests/ops/test_played_ranks.py -k "not xla" -m "not slow and not large"

# With ARGS, the slow tests can be selected too.
test: install $(CHECKER)
	$(PYTEST) -m "not large$(if $(ARGS),, and not slow)" $(ARGS)

# The large tests need a GPU to themselves, so they come last.
test-slow: install $(CHECKER)
	$(PYTEST) -m "slow and not large" $(ARGS)
	$(if $(CUDA),$(BIN)/python -m pytest -m large)

# What a change to a kernel or a route needs, without the tests that take no fused kernel.
test-gpu: install
	$(if $(CUDA),,$(error make test-gpu needs an NVIDIA GPU))
	$(PYTEST) $(GPU_TESTS) $(ARGS)

# The same on Hopper with the kernels of another GPU. SM=80 has other tiles than Ada.
test-portable:
	_JAX_CUDNN_FMHA_IMITATE=$(or $(SM),89) $(MAKE) test-gpu

# Without a GPU, runs every test of flash on the emulator, which takes hours. ARGS can narrow it.
test-emulated: install $(CHECKER)
	_JAX_CUDNN_FMHA_IMITATE=$(or $(SM),89) $(PYTEST) --emulate-all -m "flash and not large" $(ARGS)

# Without a GPU, lets the newest cuDNN judge each GPU's graphs. It fetches about 1 GB.
test-routes: install
	$(PIP) install --upgrade --no-deps --no-compile --target $(WHEELS)/cudnn-newest nvidia-cudnn-cu13 nvidia-cublas
	$(BIN)/python -m pytest -n auto --cudnn-wheels=$(WHEELS) --newest-cudnn tests/backends/test_other_gpus.py $(ARGS)

# Without a GPU, compiles the kernels with the NVRTC that a new install gets.
test-nvrtc: install $(CHECKER)
	$(PIP) install --upgrade --no-deps --no-compile --target $(WHEELS)/nvrtc-newest "nvidia-cuda-nvrtc==13.*"
	$(PYTEST) --newest-nvrtc -k "not cuda_12" tests/backends/flash/test_compiling.py tests/backends/cudnn/test_own_kernels.py

# Each route builds the package afresh. ARGS may name some of wheel, sdist and git.
test-install:
	PYTHON="$(PYTHON)" .ci/install $(or $(ARGS),wheel sdist git)

bazel: $(VENV)/.bazel
	$(BAZEL) test //... --repo_env=FMHA_PYTHON="$(abspath $(BIN))/python" \
	  $(if $(filter ON,$(WERROR)),--config=werror) $(ARGS)

# Each array gets an allocation of its own, so that an overrun shows. Following child processes
# crashes the sanitizer. docs/architecture.md says why blockwise is left out.
sanitize: install
	XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --target-processes application-only \
	  --report-api-errors no --error-exitcode 9 $(BIN)/python -m pytest -m sanitized -k "not xla"

benchmark: install
	$(BIN)/python -m benchmarks $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: install
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP)

install: $(VENV)/.installed

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'Python 3.11 or later is needed: make PYTHON=...')"
	$(PYTHON) -m venv $(VENV)

$(VENV)/.tools: pyproject.toml | $(BIN)/python
	rm -rf $(WHEELS)/headers && mkdir -p $(WHEELS)
	$(BUILD_REQUIRES) | grep -v sys_platform > $(WHEELS)/tools.txt
	$(PIP) install cmake ninja -r $(WHEELS)/tools.txt
	$(if $(LINUX),$(BIN)/python ffi/fetch_headers.py $(WHEELS)/headers)
	touch $@

$(VENV)/.installed: $(VENV)/.tools $(shell find ffi -type f)
	@echo "Installing, and compiling the extension. The first time takes a few minutes."
	$(PIP) install --no-build-isolation --editable ".[examples,test,lint$(GPU_EXTRA)]" $(PINS) \
	  -C build-dir="build/{wheel_tag}" -C cmake.define.FMHA_WERROR=$(WERROR) \
	  -C cmake.define.FMHA_HEADER_ROOT="$(abspath $(WHEELS)/headers)"
	touch $@

# What Bazel's test imports, without compiling the extension through CMake as well.
$(VENV)/.bazel: $(VENV)/.tools
	$(call LISTED,project,dependencies) > $(WHEELS)/runtime.txt
	$(PIP) install pytest -r $(WHEELS)/runtime.txt $(PINS)
	touch $@

$(WHEELS)/cudnn-9.19: | $(BIN)/python
	$(PIP) install --no-deps --no-compile --target $@ nvidia-cudnn-jit-cu13==9.19.0.56

$(WHEELS)/nvrtc-12: | $(BIN)/python
	$(PIP) install --no-deps --no-compile --target $@ nvidia-cuda-nvrtc-cu12==12.9.86

# The plugin must have the installed jaxlib's version. XLA needs ptxas and libdevice besides.
cuda-plugin: install
	@version=$$($(BIN)/python -c "from importlib.metadata import version; print(version('jaxlib'))"); \
	test -d $(WHEELS)/cuda-plugin-$$version || \
	$(PIP) install --no-deps --no-compile --target $(WHEELS)/cuda-plugin-$$version \
	  jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88

clean:
	rm -rf $(VENV) build bazel-*
