# Tools and their caches live outside the checkout, one environment for each PYTHON.
PYTHON ?= python3
TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/archie-dev
VENV := $(TOOLS)/$(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')
HARNESSES := $(TOOLS)/harnesses
export PYTHONPYCACHEPREFIX := $(TOOLS)/pycache
unexport PYTHONDONTWRITEBYTECODE
export RUFF_CACHE_DIR := $(TOOLS)/ruff
export MYPY_CACHE_DIR := $(TOOLS)/mypy
ON_PATH := PYTHONPATH=.:.ci/support:.ci/e2e:.ci/stress
PYTEST := $(VENV)/bin/python -m pytest -q -p no:cacheprovider

.PHONY: test folding lint bench stress gits mutate e2e harnesses

# Collecting first compiles once for all workers. They then stay small, which makes their forks cheap.
test: $(VENV)/.test
	$(PYTEST) --collect-only -q
	$(PYTEST) -n 4

# Some tests on a disk that ignores letter case and Unicode form, as a Mac's does. Needs root and FUSE.
folding: $(VENV)/.dev
	PART="$(or $(PART),recording,guard,selection,recovery)" $(VENV)/bin/python .ci/support/folding_disk.py $(PYTEST) -n 2 --capture=sys

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(HARNESSES)/.installed
	PATH="$$PATH:$(HARNESSES)/node_modules/.bin" $(ON_PATH) .ci/support/isolated \
		$(PYTHON) .ci/bench/run.py $(ONLY)

stress: $(VENV)/.test
	$(ON_PATH) unshare --map-root-user --mount $(PYTHON) .ci/stress/faults.py $(ONLY)
	$(ON_PATH) $(PYTHON) .ci/stress/busy_day.py archie.py
	$(ON_PATH) $(PYTHON) .ci/stress/losses.py archie.py
	$(ON_PATH) $(PYTHON) .ci/stress/losses.py archie.py server
	$(ON_PATH) $(PYTHON) .ci/stress/wreckage.py
	$(ON_PATH) $(PYTHON) .ci/stress/git_day.py
	$(ON_PATH) $(PYTHON) .ci/stress/turn_day.py
	$(ON_PATH) $(PYTHON) .ci/stress/function_day.py
	$(ON_PATH) $(PYTHON) .ci/stress/person_day.py
	$(ON_PATH) $(PYTHON) .ci/stress/set_ups.py
	SEED_FACTOR=3 $(PYTEST) -n 3
	FUZZ_ROUNDS=3000 $(PYTEST) -n 2 -k neither_crashes

# The tests that use git most, and the matrix of set-ups, on the oldest git and on the newest.
gits: $(VENV)/.test $(TOOLS)/git-2.30 $(TOOLS)/git-newest
	for git in $(TOOLS)/git-2.30 $(TOOLS)/git-newest; do \
		export PATH="$$git/bin:$$PATH"; \
		PART=git,authorship,recovery,selection,conflicts,guard,team $(PYTEST) -n 4 || exit; \
		$(ON_PATH) $(PYTHON) .ci/stress/set_ups.py 5 || exit; \
	done

$(TOOLS)/git-%:
	micromamba create -qy -p $@ -c conda-forge $(if $(filter newest,$*),git,git=$*)

# Breaks each condition in the code that writes files or refs, and expects a test to notice.
mutate: $(VENV)/.test
	$(VENV)/bin/python .ci/stress/mutate.py $(ONLY)

# The real harnesses against a scripted model, and browsers, with loopback as the only network. Linux only.
e2e: $(VENV)/.dev $(HARNESSES)/.installed
	PATH="$(HARNESSES)/node_modules/.bin:$$PATH" .ci/support/isolated $(PYTEST) -n 2 \
		.ci/e2e --ignore .ci/e2e/test_package.py
	PATH="$(HARNESSES)/node_modules/.bin:$$PATH" $(PYTEST) .ci/e2e/test_package.py

harnesses: $(HARNESSES)/.installed

$(VENV)/.test:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q pytest pytest-xdist
	touch $@

$(VENV)/.dev: .ci/requirements.txt | $(VENV)/.test
	$(VENV)/bin/pip install -q -r $<
	touch $@

$(HARNESSES)/.installed: .ci/package.json
	mkdir -p $(HARNESSES)
	cp $< $(HARNESSES)
	cd $(HARNESSES) && npm install --no-audit --no-fund
	touch $@
