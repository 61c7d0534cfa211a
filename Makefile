# The front door. README.md describes the targets.

# A later `make` keeps to the Python that the environment was made from.
PYTHON ?= $(or $(shell cat .venv/made-from 2>/dev/null),python3)
TORCH_VERSION := 2.14.1
PACKAGES := build-essential cmake ninja-build pkg-config libsleef-dev libcmocka-dev \
	libzstd-dev libxxhash-dev libhiredis-dev
PREFIX ?= /usr/local

BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --no-build-isolation --no-deps
COMPILED := $(shell find include src cli python/adapter -type f -not -name '*.pyc')
C_FILES := $(shell find include src cli examples bench tests python -name '*.[ch]' -o -name '*.cpp')

.PHONY: run setup packages test test-c test-tsan test-gpu test-python conformance lint format bench \
	wheels install clean
.NOTPARALLEL:

run: setup
	@$(BIN)/python -m torch_cairn demo $(if $(MODEL),--model "$(MODEL)") $(if $(BUDGET),--budget "$(BUDGET)")

setup: packages .venv/installed .venv/compat-installed

packages:
	@scripts/install-packages $(PACKAGES)

ifneq ($(PYTHON),$(shell cat .venv/made-from 2>/dev/null))
.PHONY: .venv/ready
endif
.venv/ready: requirements-dev.txt scripts/make-venv
	@scripts/make-venv "$(PYTHON)" $(TORCH_VERSION)
	@touch $@

.venv/installed: .venv/ready $(COMPILED) CMakeLists.txt pyproject.toml
	@echo "Building Cairn; the first time takes a few minutes"
	@$(PIP_INSTALL) --editable . -Cbuild-dir=build/python -Ccmake.define.CAIRN_WERROR=$(if $(CI),ON,OFF)
	@touch $@

.venv/compat-installed: .venv/ready $(shell find python/compat -type f -not -name '*.pyc')
	@$(PIP_INSTALL) python/compat
	@touch $@

# $(call c_tests,folder,CMake options)
define c_tests
	@cmake -S . -B $(1) -G Ninja -DCAIRN_TESTS=ON -DCAIRN_WERROR=ON $(2) --log-level=WARNING
	@cmake --build $(1)
endef

test: test-c test-tsan test-python

test-c: packages
	$(call c_tests,build/c)
	ctest --test-dir build/c --parallel 2 --output-on-failure

# ThreadSanitizer cannot cope with every randomised address layout.
test-tsan: packages
	$(call c_tests,build/tsan,-DCAIRN_SANITIZE=thread -DCMAKE_BUILD_TYPE=RelWithDebInfo)
	setarch -R ctest --test-dir build/tsan --parallel 2 --output-on-failure -L threads

# Needs an NVIDIA GPU and its driver. `make test` runs the same program against a stand-in.
test-gpu: packages
	$(call c_tests,build/c)
	build/c/tests/c/test_vram

test-python: setup
	@scripts/install-packages graphviz redis-server
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4
	$(BIN)/python -m pytest tests/conformance --every 20

conformance: setup
	$(BIN)/python -m pytest tests/conformance --numprocesses auto --maxprocesses 8

wheels: setup
	$(BIN)/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir dist . \
		-Cbuild-dir=build/python
	$(BIN)/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir dist python/compat

lint: setup
	@scripts/install-packages clang-format clang-tidy
	@clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(call c_tests,build/c)
	scripts/tidy

format: setup
	@clang-format -i $(C_FILES)
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet

.venv/bench-ready: .venv/ready requirements-bench.txt
	@$(BIN)/pip install --quiet -r requirements-bench.txt
	@touch $@

bench: setup .venv/bench-ready
	@$(BIN)/python bench/peers.py build/bench $(ROWS)
	@$(BIN)/python bench/run.py $(ROWS)
	@$(if $(ROWS),,$(BIN)/python bench/scaling.py)
	@$(if $(ROWS),,$(BIN)/python bench/compiling.py)
	@$(if $(ROWS),,$(BIN)/python bench/paging.py)

install: packages
	cmake -S . -B build/release -G Ninja
	cmake --build build/release
	cmake --install build/release --prefix "$(PREFIX)"

clean:
	rm -rf build .venv/installed
