PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test test-windows test-lowest test-conflicts test-frameworks quick bench lint lint-native tools

demo: .venv/.installed
	@$(BIN)/python examples/demo.py

# Builds the manual into site/. A broken link is an error.
docs: .venv/.installed .tools/docs/.installed
	$(BIN)/python docs/reference/make_cli.py > .tools/docs/cli.md
	PATH="$(CURDIR)/.tools/docs/bin:$$PATH" zensical build --clean --strict
	@echo "Read it with: python -m http.server --bind 127.0.0.1 --directory site"

# The tests start skillrack a thousand times, and where PYTHONDONTWRITEBYTECODE is set each would compile it again.
test: lint tools
	$(BIN)/python -m compileall -q loader
	$(BIN)/pytest -n auto --dist worksteal -ra --cov

# The files that cover the most in the least time, from each layer.
QUICK := core config plugins compat schema/test_argument_repair.py schema/test_definitions.py skills/test_reading.py \
	skills/test_symlinks.py servers/test_listing.py servers/test_results.py hosts/test_answers.py hosts/test_results.py \
	hosts/test_toolset.py serve/test_views.py

quick: lint-native
	$(BIN)/python -m compileall -q loader
	$(BIN)/pytest -n auto --dist worksteal -q $(addprefix tests/,$(QUICK)) \
		--ignore-glob='*/test_sandbox*' --ignore=tests/core/test_everyday_work.py

# These files use every dependency. The five tests in them that need mcp 2.x are left out below.
LOWEST := test_any_sdk.py test_search.py core/test_function_signatures.py core/test_masking.py core/test_middleware.py \
	core/test_rules.py config/test_lockfile.py config/test_variables.py schema/test_cost.py schema/test_engines.py \
	skills/test_calling.py skills/test_reloading.py skills/test_yaml.py servers/test_calls.py servers/test_results.py \
	hosts/test_definitions.py hosts/test_toolset.py cli/test_every_command.py cli/test_init.py \
	scripts/test_install_safety.py::test_whatever_is_accepted_as_a_package_is_only_a_name_with_versions \
	servers/test_remote.py serve/test_command.py serve/test_uvicorn.py

test-lowest: .venv/.installed-dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .tools/lowest
	$(BIN)/uv pip install --quiet --python .tools/lowest --resolution lowest-direct --compile-bytecode \
		--only-binary :all: --no-binary skillrack --editable '.[tracing]' --requirement tests/tools/lowest.txt
	.tools/lowest/bin/pytest -n auto --dist worksteal -q $(addprefix tests/,$(LOWEST)) \
		-k "not sdk_only_for_oauth and not lists_the_gateway_itself and not (test_help and login) \
		and not short_secret and not generated_reference"

# On Windows itself, run `pytest @tests/portable.txt`. Wine has races of its own, so a test that fails is run once more.
test-windows: .tools/windows/.installed
	tests/tools/windows.sh python -m pytest -n auto --dist worksteal -q -p no:cacheprovider --reruns 1 @tests/portable.txt

test-conflicts: .venv/.installed-dev
	$(BIN)/python tests/tools/conflicts.py

# Installs the current release of each framework that has no adapter into .tools/frameworks, and runs its page.
test-frameworks: .venv/.installed-dev
	$(BIN)/pytest -q tests/frameworks/check_pages.py

bench: .venv/.installed-dev tools .tools/peers/.installed .tools/agentdojo/.installed
	@$(BIN)/python benchmarks/run.py $(NAMES)

lint: lint-native
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin

lint-native: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Other people's servers and clients, which the tests run. Without npm, the tests that need it skip.
tools: .tools/python/.installed $(if $(shell command -v npm),.tools/node/.installed)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.installed

.tools/python/.installed: tests/tools/requirements.txt
	$(PYTHON) -m venv .tools/python
	.tools/python/bin/python -m pip install --quiet --requirement $<
	@touch $@

.tools/docs/.installed: docs/requirements.txt
	$(PYTHON) -m venv .tools/docs
	.tools/docs/bin/python -m pip install --quiet --requirement $<
	@touch $@

.tools/windows/.installed: tests/tools/windows.sh .venv/.installed-dev
	$< install
	@touch $@

.tools/peers/.installed: benchmarks/requirements.txt
	$(PYTHON) -m venv .tools/peers
	.tools/peers/bin/python -m pip install --quiet --requirement $<
	@touch $@

.tools/agentdojo/.installed: benchmarks/agentdojo.txt
	$(PYTHON) -m venv .tools/agentdojo
	.tools/agentdojo/bin/python -m pip install --quiet --requirement $<
	@touch $@

.tools/node/.installed: tests/tools/package.json
	mkdir -p .tools/node
	cp $< .tools/node/
	cd .tools/node && npm install --no-package-lock --no-audit --no-fund --loglevel=error
	@touch $@
