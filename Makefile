PYTHON ?= python3
CONFIG ?= configs/default.yaml
BIN := .venv/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)
# Bytecode halves the time that a worker takes to start.
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --compile-bytecode
TOGETHER := --no-print-directory --jobs 2 --output-sync=target
NO_CLUSTER := --ignore tests/real/cluster --ignore tests/real/launcher
EVERY_CORE := --numprocesses auto --dist loadscope
INSTALLED := tests/real/launcher/test_installed.py
FAULTS := tests/real/launcher/test_losses.py tests/real/launcher/test_network.py

.PHONY: serve setup quick check test test-installed test-cluster test-local test-clients lint soak bench lock clean

# exec, so that a signal sent to make reaches Drover and not a shell.
serve: .venv/.serve
	@exec $(BIN)/drover serve $(CONFIG)

setup: .venv/.dev
	$(BIN)/drover pull --no-refresh configs/default.yaml
	$(BIN)/python -m tests.support.assets
	$(BIN)/python -m tests.support.browser
	$(BIN)/python -m tests.support.hadolint
	$(BIN)/python -m tests.support.postgres

quick: setup lint
	$(BIN)/pytest -q $(EVERY_CORE) --ignore tests/real

check: setup lint
	$(BIN)/pytest -q $(EVERY_CORE) $(NO_CLUSTER)

# Tests with a cluster mostly wait, so other work runs beside them. Only one cluster runs at a time.
test: setup
	@$(MAKE) $(TOGETHER) lint test-installed
	@$(MAKE) $(TOGETHER) test-cluster test-local
	$(BIN)/pytest -q tests/real/launcher $(addprefix --ignore ,$(INSTALLED) $(FAULTS))

test-installed:
	$(BIN)/pytest -q $(INSTALLED)

# The pure tests are here to make the two lanes equally long.
test-cluster:
	$(BIN)/pytest -q tests/real/cluster
	$(BIN)/pytest -q $(FAULTS)
	$(BIN)/pytest -q tests/pure

test-local:
	$(BIN)/pytest -q $(NO_CLUSTER) --ignore tests/pure

# In a namespace that has only loopback, since the agents also call their makers' servers.
test-clients: setup
	$(BIN)/python -m tests.support.agent_programs
	unshare --net --map-root-user $(BIN)/python -m tests.support.netwatch /dev/null \
		$(BIN)/pytest -qs tests/clients $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

soak: setup
	$(BIN)/pytest -qs tests/soak

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

LOCK := $(UV) pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
lock: | $(UV)
	$(LOCK) --all-extras --group dev pyproject.toml -o requirements/dev.txt
	$(LOCK) -c requirements/dev.txt pyproject.toml -o requirements/serve.txt

clean:
	rm -rf .venv .uv

# The dev lock holds all of the serve lock, so either one satisfies `make serve`.
.venv/.%: requirements/%.txt pyproject.toml | $(BIN)/python
	@echo "Installing Python packages into .venv"
	@$(INSTALL) -r $< --editable .
	@env -u PYTHONDONTWRITEBYTECODE $(BIN)/python -m compileall -q serve_app
	@touch .venv/.serve $@

$(BIN)/python: | $(UV)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Drover needs Python 3.11 or later; try: make PYTHON=python3.11")'
	@$(UV) venv --quiet --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" .venv

# Some systems ship pip without venv, and some venv without pip.
.uv/bin/uv:
	@echo "Installing uv into .uv"
	@$(PYTHON) -m pip install --quiet --target .uv uv 2>/dev/null \
		|| { $(PYTHON) -m venv .uv && .uv/bin/python -m pip install --quiet uv; }
