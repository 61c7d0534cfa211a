# The front door. README.md describes the targets.

# A later `make` keeps to the Python that the environment was made from.
PYTHON ?= $(or $(shell cat .venv/made-from 2>/dev/null),python3)
TORCH_VERSION := 2.14.1
PACKAGES := build-essential cmake ninja-build pkg-config libsleef-dev libcmocka-dev \
	libzstd-dev libxxhash-dev libhiredis-dev libjansson-dev
PREFIX ?= /usr/local
FUZZ_SECONDS ?= 600
WERROR ?= $(if $(CI),ON,OFF)

BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --no-build-isolation --no-deps
COMPILED := $(shell find include src cli python/adapter -type f -not -name '*.pyc')
C_FILES := $(shell find include src cli examples bench tests python -name '*.[ch]' -o -name '*.cpp')

.PHONY: run setup setup-run packages test test-c test-asan test-tsan test-arm test-gpu test-python \
	test-manual test-libraries soak fuzz conformance lint format bench bench-splits wheels install clean
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

run: setup-run
	@$(BIN)/python -m torch_cairn demo $(if $(MODEL),--model "$(MODEL)") \
		$(if $(STEPS),--steps "$(STEPS)") \
		$(if $(QUANTIZE),--quantize "$(QUANTIZE)") $(if $(BUDGET),--budget "$(BUDGET)")

setup-run: packages .venv/installed .venv/compat-installed

setup: setup-run .venv/dev-ready

packages:
	@scripts/install-packages $(PACKAGES)

ifneq ($(PYTHON),$(shell cat .venv/made-from 2>/dev/null))
.PHONY: .venv/ready
endif
.venv/ready: requirements.txt scripts/make-venv
	@scripts/make-venv "$(PYTHON)" $(TORCH_VERSION)
	@touch $@

.venv/dev-ready: .venv/ready requirements-dev.txt scripts/add-dev-tools
	@scripts/add-dev-tools $(TORCH_VERSION)
	@touch $@

.venv/installed: .venv/ready $(COMPILED) CMakeLists.txt pyproject.toml
	@echo "Building Cairn; the first time takes a few minutes"
	@$(PIP_INSTALL) --editable . -Cbuild-dir=build/python -Ccmake.define.CAIRN_WERROR=$(WERROR)
	@touch $@

.venv/compat-installed: .venv/ready $(shell find python/compat -type f -not -name '*.pyc')
	@$(PIP_INSTALL) python/compat
	@touch $@

# $(call c_tests,folder,CMake options)
define c_tests
	@cmake -S . -B $(1) -G Ninja -DCAIRN_TESTS=ON -DCAIRN_WERROR=ON $(2) --log-level=WARNING
	@cmake --build $(1)
endef

# The sanitizers cannot cope with every randomised address layout.
CTEST := setarch -R ctest --parallel 2 --output-on-failure --test-dir
ASAN := -DCAIRN_SANITIZE=address,undefined

# The C tests and the Python package build the library with the same flags, so the second takes the
# first's objects. Installing PyTorch keeps only one core busy, so it runs beside the first tests.
test: export WERROR := ON
test: export CMAKE_C_COMPILER_LAUNCHER := env;CCACHE_DIR=$(CURDIR)/build/ccache;CCACHE_DEPEND=1;ccache
test: packages
	@scripts/install-packages ccache redis-server
	@$(MAKE) .venv/dev-ready & $(MAKE) test-c test-asan; failed=$$?; wait $$! && exit $$failed
	@$(MAKE) test-tsan test-python

# The fault sweeps are left to test-asan, which also sees their leaks.
test-c: packages
	$(call c_tests,build/c)
	$(CTEST) build/c -LE faults

test-asan: packages
	@scripts/install-packages redis-server
	$(call c_tests,build/asan,$(ASAN))
	$(CTEST) build/asan

test-tsan: packages
	$(call c_tests,build/tsan,-DCAIRN_SANITIZE=thread)
	$(CTEST) build/tsan -L threads

soak: export CAIRN_TEST_SOAK := 1
soak: setup fuzz
	@scripts/install-packages redis-server
	$(call c_tests,build/c)
	$(CTEST) build/c --verbose -R soak
	$(call c_tests,build/asan,$(ASAN))
	$(CTEST) build/asan --verbose -R 'faults|stress'
	$(call c_tests,build/tsan,-DCAIRN_SANITIZE=thread)
	$(CTEST) build/tsan -R stress
	$(BIN)/python -m pytest tests/python/test_endurance.py tests/python/test_triton_programs.py

fuzz: packages
	@scripts/install-packages clang libclang-rt-dev
	@cmake -S . -B build/fuzz -G Ninja -DCMAKE_C_COMPILER=clang -DCAIRN_TESTS=ON -DCAIRN_LIBFUZZER=ON \
		$(ASAN) --log-level=WARNING
	@cmake --build build/fuzz --target fuzz_ops fuzz_text fuzz_cache fuzz_model fuzz_programs
	scripts/fuzz build/fuzz $(FUZZ_SECONDS)

test-arm: packages
	@scripts/install-packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user redis-server \
		$(addsuffix -dev:arm64,libcmocka libzstd libxxhash libhiredis libjansson)
	$(call c_tests,build/arm,--toolchain cmake/aarch64.cmake)
	CAIRN_CC=aarch64-linux-gnu-gcc ctest --parallel 2 --output-on-failure --test-dir build/arm

# Needs an NVIDIA GPU and its driver, a C compiler and CMake, and installs nothing. `make test` runs
# the same program against a stand-in.
test-gpu:
	@cmake -S . -B build/gpu -G "Unix Makefiles" -DCAIRN_GPU_TEST=ON -DCAIRN_WERROR=$(WERROR) \
		-DCMAKE_RULE_MESSAGES=OFF --log-level=WARNING
	@cmake --build build/gpu --target test_vram --parallel $$(nproc)
	build/gpu/test_vram

test-python: setup
	@scripts/install-packages graphviz redis-server
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4
	$(BIN)/python -m pytest tests/conformance --every 20 --numprocesses auto --maxprocesses 4

test-manual: setup
	$(BIN)/python -m pytest tests/manual

.venv/libraries-ready: .venv/ready requirements-libraries.txt
	@scripts/add-requirements -r requirements-libraries.txt
	@touch $@

test-libraries: setup .venv/libraries-ready
	$(BIN)/python -m pytest tests/libraries

conformance: setup
	$(BIN)/python -m pytest tests/conformance --numprocesses auto --maxprocesses 8

wheels: setup-run
	$(BIN)/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir dist . \
		-Cbuild-dir=build/python
	$(BIN)/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir dist python/compat

lint: setup
	@scripts/install-packages clang-format clang-tidy
	@clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(call c_tests,build/c)
	$(BIN)/python scripts/check_layers.py build/c
	$(BIN)/mypy & scripts/tidy; failed=$$?; wait $$! && exit $$failed

format: setup
	@clang-format -i $(C_FILES)
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet

# llama.cpp is built for this CPU, so a wheel that pip has kept will not do.
.venv/bench-ready: .venv/ready requirements-bench.txt bench/llama.cmake
	@echo "Installing the peers; building llama.cpp takes a few minutes"
	@CMAKE_ARGS="-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/bench/llama.cmake" \
		$(BIN)/pip install --quiet --no-cache-dir -r requirements-bench.txt
	@touch $@

bench: setup .venv/bench-ready
	@$(BIN)/python bench/peers.py build/bench $(ROWS)
	@$(BIN)/python bench/models.py build/bench $(ROWS)
	@$(BIN)/python bench/shipping.py build/bench $(ROWS)
	@$(BIN)/python bench/run.py $(ROWS)
	@$(BIN)/python bench/steps.py $(ROWS)
	@$(BIN)/python bench/triton_rows.py $(ROWS)
	@$(BIN)/python bench/quantized.py build/bench $(ROWS) $(if $(SIZES),--sizes $(SIZES))
	@$(if $(ROWS),,$(BIN)/python bench/scaling.py)
	@$(if $(ROWS),,$(BIN)/python bench/compiling.py)
	@$(BIN)/python bench/paging.py build/bench $(ROWS)

bench-splits: setup .venv/bench-ready
	@cmake -S . -B build/release -G Ninja --log-level=WARNING
	@cmake --build build/release --target cairn_splits
	@$(BIN)/python bench/splits.py build/release/libcairn_splits.so $(ROWS) $(if $(OPS),--ops $(OPS))

install: packages
	cmake -S . -B build/release -G Ninja
	cmake --build build/release
	cmake --install build/release --prefix "$(PREFIX)"

clean:
	rm -rf build .venv/installed
