PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test
# The tests' models take far longer to compile than to run.
export XLA_FLAGS ?= --xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true

.PHONY: test environment

test: environment
	$(VENV)/bin/python -m pytest -q -n 2 --dist loadfile $(TESTS)

environment: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --no-compile --editable ".[$(EXTRAS)]"
	touch $@
