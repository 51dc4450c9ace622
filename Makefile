PYTHON ?= python3
NEWER ?= $(PYTHON)
VENV ?= .venv
BIN := $(VENV)/bin
KERNEL := CMakeLists.txt $(wildcard $(addprefix src/chainrax/interp/kernel/, \
  *.cc *.h cuda/CMakeLists.txt cuda/*.cc cuda/*.h))

PYTEST := pytest -q -n auto --maxprocesses 8 --dist worksteal
QUICK := $(PYTEST) -m "not slow"
SAMPLE := --of-each file --share
JAX_0.11 := jax==0.11.*
JAX_newest := jax
H100 := $(VENV)-h100
# Most modules are never imported, so each is compiled only on its first import.
INSTALL := $(BIN)/pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-optimized test-newer lint docs torch tools bench libraries \
  sanitize h100 wheel

demo: $(VENV)/chainrax.done
	$(BIN)/chainrax info
	$(BIN)/chainrax check
	$(BIN)/python examples/spatial_transformer.py

test: $(VENV)/chainrax.done $(VENV)/test.done
	$(BIN)/$(QUICK) $(ARGS)

test-slow: $(VENV)/chainrax.done $(VENV)/test.done $(VENV)/cases.done $(VENV)/lint.done
	$(BIN)/$(PYTEST) -m slow $(ARGS)

# The other runs turn XLA's optimisations off, which these could be sensitive to.
test-optimized: $(VENV)/chainrax.done $(VENV)/test.done
	CHAINRAX_OPTIMIZE=1 $(BIN)/$(QUICK) $(SAMPLE) 1/10 \
	  -k "interp or pool or test_transforms" $(ARGS)

# The wheel, on the JAX that GPU images carry, and on the newest with and without the
# flags that will be its defaults. Needs `make wheel` first, and Python 3.12 or later.
test-newer:
	$(MAKE) -j2 $(VENV)-0.11/installed $(VENV)-newest/installed
	$(VENV)-0.11/bin/$(QUICK) $(SAMPLE) 2/10 tests/rules tests/interp/test_kernel.py $(ARGS)
	$(VENV)-newest/bin/$(QUICK) $(SAMPLE) 3/10 tests --ignore tests/interp/test_peers.py $(ARGS)
	JAX_CUSTOM_JVP3=1 JAX_CUSTOM_VJP3=1 JAX_REMAT3=1 \
	  $(VENV)-newest/bin/$(QUICK) --share 2/4 \
	  $(addprefix tests/,rules check audit explain) $(ARGS)

$(VENV)-%/installed: $(wildcard dist/*.whl)
	$(NEWER) -m venv --clear $(@D)
	$(@D)/bin/pip install -q --no-compile '$(lastword $(sort $^))[test]' '$(JAX_$*)'
	$(@D)/bin/chainrax info
	touch $@

lint: $(VENV)/chainrax.done $(VENV)/lint.done
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(filter-out %CMakeLists.txt,$(KERNEL)) \
	  src/chainrax/interp/kernel/cuda/*.cuh tests/interp/cuda/*.cc tests/interp/cuda/*.h

docs: $(VENV)/docs.done
	$(BIN)/mkdocs build --strict

# The comparisons with PyTorch are skipped without it.
torch: $(VENV)/torch.done

# All that CI installs into .venv, so that no two targets do so at once.
tools: $(patsubst %,$(VENV)/%.done,chainrax torch test cases lint docs sanitize)

bench: $(VENV)/chainrax.done $(VENV)/bench.done
	for name in sampler ranks sweep interpolation training l2 storage rule_overhead \
	  checker checker_memory audit; do \
	  $(BIN)/python -m benchmarks.$$name $(ARGS) || exit; done

# These libraries bring many more, so they get an environment of their own.
libraries:
	$(MAKE) VENV=$(VENV)-libraries $(addprefix $(VENV)-libraries/,core.done libraries.done)
	PYTHONPATH=src $(VENV)-libraries/bin/python -m benchmarks.libraries $(ARGS)

# Needs GCC on Linux. Python is not built with the sanitizers, so their runtime goes first.
sanitize: $(VENV)/chainrax.done $(VENV)/test.done $(VENV)/sanitize.done
	$(BIN)/cmake -S . -B build/sanitize -DCHAINRAX_SANITIZE=ON \
	  -DPython_EXECUTABLE=$(abspath $(BIN)/python)
	$(BIN)/cmake --build build/sanitize -j 2
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 CHAINRAX_FAIL_ON_SKIP=1 \
	  CHAINRAX_KERNEL=$(abspath build/sanitize/libchainrax.so) \
	  $(BIN)/pytest -q --capture=sys tests/interp/test_kernel.py tests/interp/cuda \
	  -k "not unsuitable" $(SAMPLE) 4/6 $(ARGS)

# With NVIDIA's plugin JAX looks for a card at each start, so it gets its own environment,
# which borrows all else from the first.
h100: $(VENV)/chainrax.done $(VENV)/test.done
	$(MAKE) VENV=$(H100) $(H100)/h100.done
	echo "import site; site.addsitedir('$$(echo $(abspath $(VENV))/lib/*/site-packages)')" \
	  > $$(echo $(H100)/lib/*/site-packages)/borrowed.pth
	JAX_PLATFORMS=cpu $(H100)/bin/python -m pytest -q tests/interp/cuda/with_toolkit.py
	$(H100)/bin/python -m benchmarks.h100 $(ARGS)

# Needs Linux. The wheel asks for the glibc of the machine that builds it.
wheel:
	$(MAKE) VENV=$(VENV)-wheel $(VENV)-wheel/wheel.done
	rm -rf build/wheel
	$(VENV)-wheel/bin/python -m build --outdir build/wheel
	PATH="$(abspath $(VENV)-wheel/bin):$$PATH" \
	  auditwheel repair --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/chainrax.done: pyproject.toml constraints.txt $(KERNEL) | $(BIN)/python
	$(INSTALL) -c constraints.txt -e '.[examples]'
	touch $@

# One extra's packages, or for `core` chainrax's own, without building the kernel again.
$(VENV)/%.done: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -c "import tomllib; \
	  project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
	  extra = {'core': project['dependencies'], **project['optional-dependencies']}['$*']; \
	  print(*(name for name in extra if not name.startswith('chainrax')), sep='\n')" > $(VENV)/$*.txt
	$(INSTALL) -c constraints.txt -r $(VENV)/$*.txt
	touch $@
