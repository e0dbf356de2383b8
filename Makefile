PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test

.PHONY: test environment

test: environment
	$(VENV)/bin/python -m pytest -q -n 2 --dist loadfile $(TESTS)

environment: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --no-compile --editable ".[$(EXTRAS)]"
	touch $@
