# Megatron-Core, which some tests drive, needs Python 3.12. fanfold itself runs on 3.10.
PYTHON ?= $(shell for python in python3.12 python3.13 python3; do \
            $$python -c '' 2>/dev/null && echo $$python && break; done)
SOURCES := $(shell find CMakeLists.txt cmake include src python/CMakeLists.txt python/binding -type f)
CXX_FILES = $(shell git ls-files '*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh')
# .venv is for this machine alone. `pip install .` builds for every GPU.
TARGET = $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),CMAKE_CUDA_ARCHITECTURES=native,FANFOLD_CUDA=OFF)
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Ninja chooses its own job count, and reports an error if it sees that of make.
unexport MAKEFLAGS
PIP := .venv/bin/python -m pip install --quiet

.PHONY: demo test test-full test-cpp test-python test-install wheels sanitize lint format clean

demo: .venv/installed
	.venv/bin/fanfold demo

test: test-cpp test-python

test-full: test-cpp .venv/installed .venv/test-group
	.venv/bin/python -m pytest -m ''

test-cpp: .venv/build-group
	$(call ctest,default)

test-python: .venv/installed .venv/test-group
	.venv/bin/python -m pytest

# As a user would: the wheels, and the committed tree by its git URL, each in a new environment.
# The build for this machine comes first, and must leave no trace in them.
test-install: .venv/installed wheels
	$(call install_and_demo,dist/*.whl)
	$(call install_and_demo,git+file://$(CURDIR) 'git+file://$(CURDIR)#subdirectory=compat')

wheels: .venv/build-group
	rm -rf dist
	.venv/bin/python -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir dist . ./compat

sanitize: .venv/build-group
	$(call ctest,thread)
	$(call ctest,address)

lint: .venv/installed .venv/test-group .venv/lint-group
	@.venv/bin/clang-format --dry-run --Werror $(CXX_FILES)
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	cp build/editable/python/_core.pyi python/fanfold
	.venv/bin/mypy
	.venv/bin/cmake --preset default -B build/lint -DFANFOLD_PYTHON=ON \
	  -Dnanobind_DIR=$$(.venv/bin/python -m nanobind --cmake_dir)
	.venv/bin/run-clang-tidy.py -quiet -p build/lint '^$(CURDIR)/(src|tests|benchmarks|python)/.*\.cpp$$'

format: .venv/lint-group
	.venv/bin/clang-format -i $(CXX_FILES)
	.venv/bin/ruff format

clean:
	rm -rf .venv build dist compat/build compat/*.egg-info

# The build yields to tests that run beside it, which have deadlines.
define ctest
	.venv/bin/cmake --preset $(1)
	nice -n 19 .venv/bin/cmake --build build/$(1)
	.venv/bin/ctest --test-dir build/$(1) --output-on-failure --parallel
endef

define install_and_demo
	home=$$(mktemp -d) && trap 'rm -rf $$home' EXIT && $(PYTHON) -m venv $$home && \
	  $$home/bin/pip install --quiet $(1) && cd $$home && \
	  bin/fanfold info | grep '$(if $(shell command -v nvcc),built for 80.*120,not built)' && \
	  bin/fanfold demo && bin/python -c 'import deep_ep; deep_ep.HybridEPBuffer'
endef

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'

.venv/%-group: pyproject.toml | .venv/pyvenv.cfg
	$(PIP) --group $*
	touch $@

.venv/installed: .venv/build-group $(SOURCES)
	$(PIP) --no-build-isolation --editable . -C build-dir=build/editable -C cmake.define.$(TARGET)
	$(PIP) --no-build-isolation --editable compat
	touch $@
