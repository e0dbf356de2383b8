PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test
# Modules are compiled as they are first used. Without that, each process would take seconds longer to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test environment

# The demo model is a check of the installation, which knows only coloured shapes.
demo: $(VENV)/installed
	$(VENV)/bin/python scripts/generate.py --model demo --image qwen3vl_jax/demo/shapes.png --prompt "Describe this image."

# The tests' models take far longer to compile than to run, so the compiler does as little as it can. Python 3.11's jax
# also has an older code generator, which is quicker still. Later versions refuse its flag.
UNOPTIMISED = --xla_llvm_disable_expensive_passes=true --xla_backend_optimization_level=0 \
	--xla_cpu_opt_preset=FAST_COMPILE --xla_cpu_parallel_codegen_split_count=1
test: export XLA_FLAGS ?= $(UNOPTIMISED) $(shell test -d $(VENV)/lib/python3.11 && echo --xla_cpu_use_fusion_emitters=false)
# Otherwise the idle threads of one worker's torch and BLAS spin on the core that the other needs.
test: export OMP_WAIT_POLICY = passive
test: export OPENBLAS_NUM_THREADS = 1
test: environment
	$(VENV)/bin/python -m pytest -q -n 2 --dist loadfile $(TESTS)

environment: $(VENV)/installed-$(EXTRAS)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --no-compile --editable ".[$*]" $(PINS)
	touch $@
