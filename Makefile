PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Each worker starts its own servers, and keeps a file's tests together for their fixtures.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
# The editable install links each file, so it is made again when a directory's contents change.
PACKAGES := application archive cli daemon domain forecasting model_store notebook producers runtime streaming web
SOURCE_DIRECTORIES := $(shell find $(PACKAGES) -type d ! -name __pycache__)

# The demo forecasts with LiteRT, so it needs neither the training libraries nor the plotting one.
LIST_DEMO_REQUIREMENTS := import tomllib; \
	print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')
UNUSED_BY_DEMO := ^(keras|matplotlib|tensorflow)[^a-z-]
INSTALL := $(BIN)/pip install -q -c constraints.txt --config-settings editable_mode=strict

.PHONY: setup demo test test-slow faults lint speed papers
setup: .venv/installed

$(BIN)/pip:
	@command -v $(PYTHON) >/dev/null || { echo "smogcast needs $(PYTHON). Install it, or give its path: make PYTHON=..."; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt $(SOURCE_DIRECTORIES) | $(BIN)/pip
	$(INSTALL) -e '.[test]'
	touch $@ .venv/demo-installed

.venv/demo-installed: pyproject.toml constraints.txt $(SOURCE_DIRECTORIES) | $(BIN)/pip
	$(BIN)/python -c "$(LIST_DEMO_REQUIREMENTS)" | grep -Ev '$(UNUSED_BY_DEMO)' > .venv/demo-requirements.txt
	$(BIN)/pip install -q -c constraints.txt --no-warn-conflicts -r .venv/demo-requirements.txt
	$(INSTALL) --no-deps -e .
	touch $@

# A visible GPU would be served through TensorFlow.
demo: .venv/demo-installed
	CUDA_VISIBLE_DEVICES= $(BIN)/smogcast demo --speed 3 $(OPTIONS)

test: setup
	$(PYTEST) -m 'not slow'

# The harness runs alone: its three brokers would starve the daemons of other tests.
test-slow: setup
	$(PYTEST) -m slow --ignore tests/faults/test_harness.py
	$(BIN)/pytest tests/faults/test_harness.py

faults: setup
	PYTHONPATH=tests $(BIN)/python -m fault_injection $(FAULTS)

# Quix Streams needs older libraries than smogcast's, so it is installed apart.
speed: setup
	test -d .venv/peers || $(BIN)/pip install -q --target .venv/peers quixstreams==3.28.2
	PYTHONPATH=benchmarks $(BIN)/python -m speed $(MEASURES)

papers: setup
	$(INSTALL) -e '.[papers]'
	$(BIN)/python benchmarks/papers $(SHUNYI) $(JIANGXI) build/papers $(OPTIONS)

lint: setup
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports
