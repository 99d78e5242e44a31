PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := -m pip install --quiet --disable-pip-version-check
# Most modules of the large packages are never imported, and compiling them takes minutes.
LAZY_PIP := $(PIP) --no-compile

# The real training tools are gigabytes, so they get an environment of their own.
HEAVY := .venv-integrations
# MindInsight pins an old protobuf and numpy.
MINDINSIGHT := .venv-mindinsight
OLDEST := .venv-oldest
NEWEST := .venv-newest
# Not extras of the package: installing one deletes the extension, which other jobs may be using.
PACKAGING := .venv-packaging
ACTIONLINT := .venv-actionlint
CORE_TESTS := tests/core tests/storage tests/formats tests/cli tests/faults/test_directories.py \
	tests/faults/test_simulation.py
TORCH := torch==2.13.0
# Its dependencies include the real wandb and an older Transformers. Its loggers need neither.
VERL := --no-deps verl==0.9.1
TWO_CORES := -q -n 2 --dist worksteal

# The tests start hundreds of Pythons, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

C_SOURCES := $(wildcard src/steptally/core/c/*.c)
C_FILES := $(C_SOURCES) $(wildcard src/steptally/core/c/*.h)
EXTENSION := steptally/core/_compiled.abi3.so
PACKAGE := pyproject.toml setup.py $(C_FILES)
COMPILE = $(CC) -std=c11 -shared -fPIC -Wall -Wextra -Wshadow -Wconversion -Werror $(C_SOURCES) \
	-isystem "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')"

# Python leaks at exit by design; tests/core/test_leaks.py counts references and bytes instead.
SANITIZED = LD_PRELOAD="$$($(CC) -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0 \
	PYTHONMALLOC=malloc PYTHONPATH=$(abspath build/sanitized) STEPTALLY_TEST_NEEDS_CORE=1

.PHONY: demo test lint lint-workflows bench fuzz sanitized wheel
.PHONY: test-slow test-twin test-sanitized test-oldest test-newest test-arm
.PHONY: test-integrations test-crashes test-wheel

demo: $(VENV)/.has-demo
	$(BIN)/steptally --version
	$(BIN)/python examples/actor_learner.py
	$(BIN)/steptally plot runs/cartpole/episodes --key return --smooth 0.95
	$(BIN)/python examples/grpo.py
	$(BIN)/steptally report runs/cartpole runs/grpo --output runs/report.html

test: $(VENV)/.has-test
	$(BIN)/pytest $(TWO_CORES) -m "not slow"

test-slow: $(VENV)/.has-test
	$(BIN)/pytest $(TWO_CORES) -m slow

test-twin: $(VENV)/.has-test
	STEPTALLY_PURE_PYTHON=1 $(BIN)/pytest $(TWO_CORES) tests/storage tests/formats tests/faults \
		tests/integrations

test-sanitized: sanitized
	$(SANITIZED) $(BIN)/pytest $(TWO_CORES) tests/core tests/storage/test_rows.py tests/storage/test_batches.py

fuzz: sanitized
	cd tests && $(SANITIZED) $(abspath $(BIN))/python -m support.fuzzing $(or $(ROUNDS),1000000) $(SEED)

test-oldest: $(OLDEST)/.has-test
	$(OLDEST)/bin/pytest $(TWO_CORES) $(CORE_TESTS)

# The last line runs the newest Python's build on the default Python, as the stable ABI promises.
test-newest: $(VENV)/.has-test $(NEWEST)/.has-test
	$(NEWEST)/bin/python --version
	$(NEWEST)/bin/pytest $(TWO_CORES) $(CORE_TESTS)
	$(BIN)/pytest $(TWO_CORES) tests/core/test_twin.py

test-arm:
	.ci/arm

wheel: $(PACKAGING)/.has-tools
	PATH="$(abspath $(PACKAGING))/bin:$$PATH" .ci/wheel

test-wheel: wheel $(VENV)/.has-test
	$(PACKAGING)/bin/cibuildwheel --print-build-identifiers --platform linux
	$(PACKAGING)/bin/cibuildwheel --print-build-identifiers --platform macos
	$(BIN)/pytest -q -rP tests/install

lint: $(VENV)/.has-lint node_modules/.has-lint lint-workflows
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	node_modules/.bin/biome ci --error-on-warnings
	node_modules/.bin/tsc
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(COMPILE) -O3 -o /dev/null

# The makers of actionlint publish it on neither PyPI nor npm, so it comes from conda-forge.
lint-workflows: export PATH := $(PATH):$(abspath $(ACTIONLINT))/bin
lint-workflows:
	@if ! command -v actionlint > /dev/null && command -v micromamba > /dev/null; then \
		micromamba create --quiet --yes --prefix $(abspath $(ACTIONLINT)) \
			--override-channels --channel conda-forge actionlint; \
	fi
	@if command -v actionlint; then \
		actionlint .github/workflows/*.yml; \
	else \
		echo "The workflows were not checked: install actionlint or micromamba." >&2; \
		test -z "$$STEPTALLY_TEST_NEEDS_ACTIONLINT"; \
	fi

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

test-integrations: $(HEAVY)/.has-tools $(MINDINSIGHT)/.has-tools
	MINDINSIGHT_PYTHON=$(abspath $(MINDINSIGHT))/bin/python $(HEAVY)/bin/pytest -q \
		tests/integrations/real_tools

test-crashes: $(VENV)/.has-test
	cd tests && $(abspath $(BIN))/python -m simulation $(or $(FAULTS),101000) $(SEED)
	cd tests && $(abspath $(BIN))/python -m simulation --mirror $(or $(FAULTS),101000) $(SEED)
	STEPTALLY_TEST_EVERY_OPERATION=1 $(BIN)/pytest $(TWO_CORES) tests/faults/test_crash_rounds.py
	cd tests && $(abspath $(BIN))/python -m support.crash_rounds $(or $(ROUNDS),1000)

# A copy of the package, with the code that stands in for x86's instructions elsewhere.
sanitized: $(VENV)/.has-test
	rm -rf build/sanitized
	mkdir -p build/sanitized
	cp -R src/steptally build/sanitized
	$(COMPILE) -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all -DSTEPTALLY_PORTABLE \
		-o build/sanitized/$(EXTENSION)

node_modules/.has-lint: package.json
	npm install --silent --no-package-lock --no-audit --no-fund
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The old extension goes first: if the C does not build, the install succeeds without it.
$(VENV)/.has-%: $(PACKAGE) | $(BIN)/python
	rm -f src/$(EXTENSION)
	$(BIN)/python $(PIP) --editable ".[$*]"
	touch $@

$(OLDEST)/.has-test: $(PACKAGE)
	$(PYTHON) -m venv $(OLDEST)
	sed -n '/^dependencies = /,/^]/p; /^plot = /p; /^parquet = /p' pyproject.toml \
		| sed -n 's/.*"\(.*\)>=\(.*\)".*/\1==\2/p' > $(OLDEST)/bounds.txt
	$(OLDEST)/bin/python $(LAZY_PIP) --requirement $(OLDEST)/bounds.txt --editable ".[test]"
	touch $@

$(NEWEST)/.has-test: $(PACKAGE)
	"$$($(PYTHON) .ci/newest_python.py)" -m venv $(NEWEST)
	$(NEWEST)/bin/python $(LAZY_PIP) --editable ".[test]"
	touch $@

# The CPU build of torch is a tenth of the size. If pip finds none, set TORCH_INDEX to PyTorch's.
$(HEAVY)/.has-tools: $(PACKAGE)
	$(PYTHON) -m venv $(HEAVY)
	$(HEAVY)/bin/python $(LAZY_PIP) $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) $(TORCH)
	$(HEAVY)/bin/python $(LAZY_PIP) $(TORCH) --editable ".[test,test-integrations]"
	$(HEAVY)/bin/python $(LAZY_PIP) $(VERL)
	touch $@

# The newest Python builds the wheel: with the headers of 3.11, each result costs a further call.
$(PACKAGING)/.has-tools:
	"$$($(PYTHON) .ci/newest_python.py)" -m venv $(PACKAGING)
	$(PACKAGING)/bin/python $(LAZY_PIP) abi3audit "auditwheel>=6.8" build "cibuildwheel==4.*"
	touch $@

$(MINDINSIGHT)/.has-tools:
	$(PYTHON) -m venv $(MINDINSIGHT)
	$(MINDINSIGHT)/bin/python $(LAZY_PIP) mindinsight==2.3.1 "numpy<2"
	touch $@
