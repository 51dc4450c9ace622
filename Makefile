PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNEL := CMakeLists.txt $(wildcard src/chainrax/interp/kernel/*.cc src/chainrax/interp/kernel/*.h)

.PHONY: demo test lint docs torch bench sanitize

demo: $(VENV)/chainrax.done
	$(BIN)/chainrax info
	$(BIN)/chainrax check
	$(BIN)/python examples/spatial_transformer.py

test: $(VENV)/chainrax.done $(VENV)/test.done
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/chainrax.done $(VENV)/lint.done
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(filter-out CMakeLists.txt,$(KERNEL))

docs: $(VENV)/docs.done
	$(BIN)/mkdocs build --strict

# The comparisons with PyTorch are skipped without it.
torch: $(VENV)/torch.done

bench: $(VENV)/chainrax.done
	for name in sampler training l2 rule_overhead checker; do \
	  $(BIN)/python -m benchmarks.$$name $(ARGS) || exit; done

# Needs GCC on Linux. Python is not built with the sanitizers, so their runtime goes first.
sanitize: $(VENV)/chainrax.done $(VENV)/test.done
	$(BIN)/pip install -q cmake
	$(BIN)/cmake -S . -B build/sanitize -DCHAINRAX_SANITIZE=ON \
	  -DPython_EXECUTABLE=$(abspath $(BIN)/python)
	$(BIN)/cmake --build build/sanitize -j 2
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  CHAINRAX_CASES=$${CHAINRAX_CASES:-60} ASAN_OPTIONS=detect_leaks=0 CHAINRAX_FAIL_ON_SKIP=1 \
	  CHAINRAX_KERNEL=$(abspath build/sanitize/libchainrax.so) \
	  $(BIN)/pytest -q --capture=sys tests/interp/test_kernel.py -k "not unsuitable"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/chainrax.done: pyproject.toml constraints.txt $(KERNEL) | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e '.[examples]'
	touch $@

# One extra's packages, without building the kernel again.
$(VENV)/%.done: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -c "import tomllib; \
	  extra = tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['$*']; \
	  print(*(name for name in extra if not name.startswith('chainrax')), sep='\n')" > $(VENV)/$*.txt
	$(BIN)/pip install -q -c constraints.txt -r $(VENV)/$*.txt
	touch $@
