# Each target sets up what it needs, inside this folder.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraints constraints.txt
# The tests start hundreds of interpreters, which would each compile every import anew.
unexport PYTHONDONTWRITEBYTECODE
EXTRAS := postgres,desk,otel,pydantic-ai,langgraph,adk,openai-agents,http,sqlalchemy,mcp

.PHONY: demo test quick lint bench soak soak-limits simulate constraints tools

demo: .venv/.base
	$(BIN)/surefoot demo

# Four workers keep two cores busy, since many tests wait for a sync or for another process.
WORKERS := -n 4 --dist loadfile --no-loadscope-reorder

test: .venv/.dev
	$(MAKE) --no-print-directory --jobs 2 tools .venv/.compiled
	$(BIN)/pytest $(WORKERS) $(ARGS)

# On SQLite, less the files that spend their time on large imports, real processes and real seconds.
SLOW := core/test_sdk $(addprefix engine/test_,crashes feed healing interrupts isolation timers)
quick: .venv/.dev
	$(BIN)/pytest -q -n 3 --dist worksteal $(addprefix tests/,core store engine api admin) \
		-k "not (postgres or soak or both_stores or a_long_)" $(SLOW:%=--ignore tests/%.py) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench tools
	-$(MAKE) --silent .tools/restate
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/.dev tools
	$(BIN)/python -m tests.soak $(ARGS)

soak-limits: .venv/.dev tools
	$(BIN)/python -m tests.soak_limits $(ARGS)

simulate: .venv/.dev
	$(BIN)/python -m surefoot.proof.simulator $(ARGS)

constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group dev --group bench --output-file constraints.txt pyproject.toml

tools:
	bash .ci/tools

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[$(EXTRAS)]' --group dev
	touch $@

# Or each worker would compile the same frameworks at the same time. The workers report any error.
.venv/.compiled: .venv/.dev
	-$(BIN)/pytest --collect-only >/dev/null
	touch $@

.venv/.bench: .venv/.dev
	$(INSTALL) --group bench
	touch $@

# The package for this platform alone, because the one that wraps it reports each install.
.tools/restate:
	npm install --silent --ignore-scripts --prefix $@.new \
		@restatedev/restate-server-$$(node --print 'process.platform + "-" + process.arch')@1.8.1
	mv $@.new $@
