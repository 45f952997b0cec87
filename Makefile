PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test quick versions reference lint bench scorecard gpu wheel clean

demo: .venv/.installed
	$(BIN)/truetally demo

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# The core's tests that start no ranks and no compiler.
QUICK := $(addprefix tests/recording/test_,values.py misuse.py steps.py windows.py) \
	tests/states tests/report tests/runlog/test_log.py tests/compatibility
quick: lint
	$(BIN)/pytest --quiet $(QUICK)

# The versions that fine-tuning tools pin. Each set is laid over the development environment.
TRAINERS := $(addprefix tests/integrations/test_,transformers.py transformers_cases.py \
	transformers_ranks.py sft.py)
OVERLAYS := $(patsubst tests/versions/%.txt,.venv/versions/%,$(wildcard tests/versions/trl-*.txt))
versions: $(OVERLAYS)
	@for overlay in $(OVERLAYS); do echo $$overlay; \
		PYTHONPATH=$$PWD/$$overlay $(BIN)/pytest --quiet -p no:huggingface_hub $(TRAINERS) || exit; done

.venv/versions/trl-%: tests/versions/trl-%.txt | .venv/.installed-dev
	rm -rf $@
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $@ -r $<

reference: .venv/.installed-dev
	$(BIN)/python docs/reference.py
	$(BIN)/python -m tests.compatibility.test_public_api

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One of them: make bench BENCH=benchmarks/recording.py
BENCH ?= $(filter-out benchmarks/timing.py,$(wildcard benchmarks/*.py))
bench: .venv/.installed-dev
	@for script in $(BENCH); do $(BIN)/python $$script || exit; done

scorecard: .venv/.installed-dev
	$(BIN)/python -m scorecard
	$(BIN)/python -m scorecard.guard
	$(BIN)/python -m scorecard.verdicts

# Every check that needs a GPU, with whichever Python has a CUDA build of torch, and torchmetrics.
gpu:
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m pytest -m gpu tests/gpu tests/recipes
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m truetally demo
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) benchmarks/recording.py --gpu

wheel: .venv/.installed
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

clean:
	rm -rf dist .venv .mypy_cache .ruff_cache .pytest_cache .import_linter_cache

# torch goes in first and alone, so that nothing else chooses its version.
.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) -e .
	touch $@

# DeepSpeed is built against the torch that is here, with none of its compiled operators.
.venv/.installed-dev: .venv/.installed
	$(INSTALL) -e '.[dev]'
	$(INSTALL) einops hjson ninja py-cpuinfo pydantic setuptools
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(INSTALL) --no-deps --no-build-isolation deepspeed
	touch $@
