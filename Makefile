# Each target installs what it needs (with apt, and with pip into build/venv), builds, and runs.
comma := ,
JOBS ?= $(shell nproc)
VENV := build/venv
PYTHON := PYTHONPATH=$(CURDIR)/build/release/python $(VENV)/bin/python
WITH_PYTHON := -DAFDLINK_PYTHON=ON -DPython_EXECUTABLE=$(CURDIR)/$(VENV)/bin/python
NO_GPU := -DAFDLINK_CUDA_TARGETS= -DAFDLINK_HIP_TARGETS=
UNITY := -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0
SANITIZED := -DAFDLINK_TESTS=ON $(NO_GPU) $(UNITY) -DCMAKE_BUILD_TYPE=None
EVERYTHING := -DAFDLINK_TESTS=ON -DAFDLINK_BENCHMARKS=ON $(WITH_PYTHON)

ifeq ($(shell command -v nvcc)$(wildcard /usr/local/cuda)$(CUDA_HOME),)
CUDA := build/cuda
export CUDA_HOME := $(CURDIR)/build/cuda/nvidia/cu13
endif

configure = cmake -S . -B build/$(1) -G Ninja -DCMAKE_CXX_COMPILER_LAUNCHER=ccache $(2)
compile = $(call configure,$(1),$(2)) && cmake --build build/$(1) --parallel $(JOBS) $(3)
# Two programs at a time and no more, because each has several processes that poll.
run_tests = ctest --test-dir build/$(1) --output-on-failure --parallel 2
files = $(shell git ls-files --cached --others --exclude-standard $(1))
SOURCES = $(call files,'*.c' '*.cc' '*.cu' '*.h')
SCRIPTS := .ci/run deploy/install-deps tests/rdma/guest tests/rdma/init tests/rdma/suite tests/rdma/namespaces \
  tests/rdma/systemd tests/bench/perftest tests/gpu/pack-kit tests/gpu/run tests/package/service \
  tests/package/lifecycle deploy/completion.bash deploy/debian/postinst deploy/debian/postrm deploy/debian/prerm

DEPS := deps-build deps-test deps-package deps-debootstrap deps-bench deps-lint

.PHONY: build demo install package test test-native test-python test-package build-asan sanitize lint lint-python \
  lint-native format bench clean $(DEPS)

build: deps-build
	$(call compile,release,,--target afdlink afdlink_c gpu_modules)

demo: build
	build/release/bin/afdlink demo

install: build
	cmake --install build/release

package: build deps-package
	rm -rf build/package
	cpack --config build/release/CPackConfig.cmake -B build/package

test-package: package deps-debootstrap
	tests/package/lifecycle build/package/*.deb

test: test-native
	$(MAKE) test-python

test-native: deps-test $(VENV)/ready $(CUDA)
	$(call compile,release,-DAFDLINK_TESTS=ON -DAFDLINK_REQUIRE_GPU=ON $(WITH_PYTHON))
	$(call run_tests,release)

# After test-native, whose build it uses.
test-python:
	$(PYTHON) -m pytest

build-asan: deps-test
	$(call compile,asan,$(SANITIZED) "-DAFDLINK_SANITIZE=address$(comma)undefined")

sanitize: build-asan
	$(call run_tests,asan)
	$(call compile,tsan,$(SANITIZED) -DAFDLINK_SANITIZE=thread)
	TSAN_OPTIONS=halt_on_error=1 setarch -R $(call run_tests,tsan)

lint: lint-python lint-native

lint-python: $(VENV)/ready
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy

lint-native: deps-test deps-bench deps-lint $(VENV)/ready
	@clang-format-16 --dry-run --Werror $(SOURCES)
	shellcheck $(SCRIPTS)
	$(call configure,lint,$(EVERYTHING) $(NO_GPU) $(UNITY))
	run-clang-tidy-16 -p build/lint -quiet -j $(JOBS) -extra-arg=-Wno-unknown-warning-option '^(?!.*(nanobind|simulation_))'
	clang-tidy-16 --quiet kernels/gpu/module.cu -- -x hip --cuda-host-only --rocm-path=/usr -nogpulib -std=c++20 \
	  -Ibuild/lint/include/kernels -Ibuild/lint/include/layout
	clang-tidy-16 --quiet client/c/examples/exchange.c -- -std=c99 -Ibuild/lint/include/c

format: deps-lint $(VENV)/ready
	@clang-format-16 -i $(SOURCES)
	$(VENV)/bin/ruff format .

bench: deps-bench $(VENV)/ready
	$(call compile,release,-DAFDLINK_BENCHMARKS=ON $(WITH_PYTHON))
	$(VENV)/bin/pip install --quiet --group bench
	$(PYTHON) tests/bench/compare.py build/release/bin --plot build/latency.svg $(BENCH_FLAGS)
	$(PYTHON) tests/bench/matrix.py build/release/bin
	build/release/bin/bench_scale build/release/bin/afdlink time
	build/release/bin/bench_failover build/release/bin/afdlink
	tests/rdma/guest tests/bench/perftest build/release/bin

clean:
	rm -rf build

$(DEPS): deps-%:
	deploy/install-deps $*

$(VENV)/ready: pyproject.toml
	deploy/install-deps python
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --upgrade pip
	$(VENV)/bin/pip install --quiet --no-compile --group dev
	touch $@

build/cuda: | $(VENV)/ready
	$(VENV)/bin/pip install --quiet --no-warn-conflicts --target $@ 'cuda-toolkit[nvcc,cudart,cccl]==13.0.*'
