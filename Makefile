# Needs Python 3.11 or later, and nothing else. Choose one with `make PYTHON=python3.12 …`.
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/python deploy/install.py

.PHONY: up install test test-clients test-engines lint

up: $(if $(filter --no-engine,$(ARGS)),.venv/installed-no-engine,install)
	@exec $(BIN)/ace-fleet up $(ARGS)

install: .venv/installed

# The tests start hundreds of interpreters, and each would compile the sources anew.
test: .venv/installed-dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder \
		-m 'not slow' $(ARGS)

# With real Codex, Claude Code, opencode and the Vercel AI SDK. It needs npm, and 1.5 GB of disk.
test-clients: .venv/installed-dev
	npm install --prefix tests/real_clients --no-package-lock --no-audit --no-fund
	$(BIN)/pytest tests/real_clients/test_agents.py $(ARGS)

# Against real servers: `make test-engines VLLM=path/to/vllm LLAMA_SERVER=path/to/llama-server`.
test-engines: .venv/installed-dev
	@test -n "$(VLLM)$(LLAMA_SERVER)$(SGLANG_SOURCE)" || { echo "Set VLLM, LLAMA_SERVER or SGLANG_SOURCE." >&2; exit 1; }
	$(BIN)/pytest tests/real_engines $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "ACE Fleet needs Python 3.11 or later on PATH." >&2; exit 1; }
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/installed-no-engine: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL)
	@touch $@

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) engine plot
	@touch .venv/installed-no-engine $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) engine dev
	@touch .venv/installed-no-engine .venv/installed $@
