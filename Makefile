# Both `make run` and `make test` set up all that they need. To choose the Python: make PYTHON=python3.12 test

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
PYTHONS := $(or $(PYTHON),python3 python3.14 python3.13 python3.12 python3.11 python)

# Tests spend half their time waiting for servers and leases, so three at a time suit two cores.
LANES := 3

export PATH := $(CURDIR)/.tools/redis/bin:$(CURDIR)/.tools/node/bin:$(PATH)

# The tests start hundreds of Python processes, and each would otherwise compile all of Guild.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test check lint test-llm server node
.NOTPARALLEL:

run: .venv/.installed server
	@$(BIN)/python agents/demo.py

test: lint server test-typescript
	$(BIN)/pytest -n $(LANES)
	$(BIN)/pytest -n $(LANES) --shards 3 -k "not memory" $(SHARDED_SHARE)

# The behaviour tests on guilds of three shards. `make test` runs a share of them.
SHARDED_SHARE = $(patsubst %,tests/handling/test_%.py,outcomes cancel sessions questions ask_anyone streaming) \
	tests/workflows/test_undo.py
.PHONY: test-shards
test-shards: .venv/.installed-dev server
	$(BIN)/pytest -n $(LANES) --shards 3 $(addprefix tests/,handling worker client api workflows builtin testing journal)

# The quick loop: all but the tests that start a process, such as Redis or a worker.
check: lint
	$(BIN)/pytest -n 2 --in-process

lint: .venv/.installed-dev lint-js
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The scripts of the chat page and the console.
BIOME := .tools/biome-2.6.12/node_modules/.bin/biome
.PHONY: lint-js
lint-js: node $(BIOME)
	cd guild/gateway && $(abspath $(BIOME)) lint --error-on-warnings

.tools/biome-%/node_modules/.bin/biome: | node
	npm install --silent --no-save --ignore-scripts --prefix .tools/biome-$* @biomejs/biome@$*

test-llm: .venv/.installed-dev .tools/llm/model/chat_template.jinja server
	HF_HUB_DISABLE_UPDATE_CHECK=1 $(BIN)/pytest -s tests/llm/real_model.py

.tools/llm/model/chat_template.jinja: tests/llm/prepare_model.py .tools/llm/.installed
	.tools/llm/bin/python tests/llm/prepare_model.py $(@D)

.tools/llm/.installed: | $(BIN)/pip
	$(BIN)/python -m venv .tools/llm
	.tools/llm/bin/pip install --quiet --disable-pip-version-check torch==2.13.0 "transformers[serving]==5.27.1" requests
	@touch $@

# The official AG-UI client, which tests run against the gateway.
AG_UI_CLIENT := .tools/ag-ui-1.0.5/node_modules/@ag-ui/client
test: $(AG_UI_CLIENT)

.tools/ag-ui-%/node_modules/@ag-ui/client: | node
	npm install --silent --no-save --ignore-scripts --prefix .tools/ag-ui-$* @ag-ui/client@$*

# MCP's conformance kit, against a gateway. The kit needs Node 22.
MCP_KIT := .tools/mcp-conformance-0.2.0-alpha.12/node_modules/.bin/conformance
.PHONY: test-mcp
test-mcp: export PATH := $(CURDIR)/.tools/node-22/bin:$(PATH)
test-mcp: .venv/.installed-dev server $(MCP_KIT)
	$(BIN)/python -m tests.protocols.conformance $(MCP_KIT)

.tools/mcp-conformance-%/node_modules/.bin/conformance: | .tools/node-22/bin/node
	npm install --silent --no-save --ignore-scripts --prefix .tools/mcp-conformance-$* @modelcontextprotocol/conformance@$*

.tools/node-22/bin/node:
	$(FETCH) nodejs=22

server:
	@sh broker/install.sh

# Only tests need Node.
node:
	@sh typescript/install-node.sh

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e ".[dev]"
	@touch $@ .venv/.installed

# pip comes last in a new environment, so one that was left half made is made again.
$(BIN)/pip:
	@for python in $(PYTHONS); do \
		"$$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || continue; \
		echo "$$python -m venv .venv"; \
		"$$python" -m venv .venv && exit 0; \
		echo "$$python could not make .venv. On Debian and Ubuntu, install python3-venv." >&2; \
		exit 1; \
	done; \
	echo "Guild needs Python 3.11 or newer, and found none among: $(PYTHONS)." >&2; \
	echo "Install one, or name it: make PYTHON=/path/to/python $(MAKECMDGOALS)" >&2; \
	exit 1

# The released code, to compare with. It comes from the repository's history, which `make test` does not need.
RELEASE := 92e15f7
RELEASED := .tools/$(RELEASE)/.extracted

$(RELEASED):
	mkdir -p $(@D)
	git archive --output $(@D)/guild.tar $(RELEASE) guild
	tar -xf $(@D)/guild.tar -C $(@D)
	@touch $@

# Released workers and clients share a guild with those of this checkout.
.PHONY: released test-mixed
released: $(RELEASED)
test-mixed: .venv/.installed-dev released server
	$(BIN)/pytest tests/released/mixed_workers.py

# The worker's CPU time per message, against the release's. For one workload: make bench-cpu ARGS="--only relay"
.PHONY: bench-cpu
bench-cpu: .venv/.installed-dev released server
	$(BIN)/python -m tests.bench.cpu $(ARGS)

# Guild against its peers and the release. To run a part: make bench ARGS="--only relay --rounds 1"
.PHONY: bench
bench: .venv/.installed-dev .tools/peers/.installed .tools/postgres/bin/postgres .tools/temporal/bin/temporal \
		released server
	$(BIN)/python -m tests.bench.compare --peers .tools/peers/bin/python $(ARGS)

.tools/peers/.installed: tests/bench/requirements.txt | $(BIN)/pip
	$(BIN)/python -m venv .tools/peers
	.tools/peers/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	@touch $@

.tools/postgres/bin/postgres:
	$(FETCH) postgresql=18.6

.tools/temporal/bin/temporal:
	$(FETCH) temporalio-cli=1.7.0

# Redis's CPU time per message at 1, 4 and 16 shards, and each node's share of it on a Cluster.
# For a quick look: make bench-shards ARGS="--rounds 1 --messages 10000"
.PHONY: bench-shards
bench-shards: .venv/.installed-dev server
	$(BIN)/python -m tests.bench.shards $(ARGS)

# 2,000 connected users on one gateway. For fewer: make bench-gateway ARGS="--users 100"
.PHONY: bench-gateway
bench-gateway: .venv/.installed-dev server
	$(BIN)/python -m tests.bench.gateway $(ARGS)

# A seeded run under faults. Sizes are for each seed: make chaos SEEDS="1 2 3" FAULTS=170 MESSAGES=340000
# ONLY=single, restarts, cluster, cluster-wait, sentinel, sentinel-wait or shards-wait runs one topology's share.
# ONLY=mixed runs the guild in Python and TypeScript.
# JOBS=2 makes two runs at a time, each with servers of its own.
.PHONY: chaos
chaos: .venv/.installed-dev server typescript
	$(BIN)/python -m tests.faults.chaos $(if $(SEEDS),--seeds $(SEEDS)) $(if $(FAULTS),--faults $(FAULTS)) \
		$(if $(MESSAGES),--messages $(MESSAGES)) $(if $(ONLY),--only $(ONLY)) $(if $(JOBS),--jobs $(JOBS))

# 10,000 orders of the example, with a flaky bank, cancels, kills and a backup.
# For fewer: make chaos-orders ARGS="--orders 400 --kills 2 --seed 1"
.PHONY: chaos-orders
chaos-orders: .venv/.installed-dev server
	$(BIN)/python -m tests.faults.orders $(ARGS)

# Generated handlers, restarted at their checkpoints: make soak-replay HANDLERS=20000 SEED=1
# A handler that fails is printed, with the ONLY= and MODE= that run it again.
SOAK = $(abspath $(BIN))/python -m tests.journal.generated.soak $(if $(HANDLERS),--handlers $(HANDLERS)) \
	$(if $(SEED),--seed $(SEED)) $(if $(ONLY),--only $(ONLY)) $(addprefix --mode ,$(MODE))
.PHONY: soak-replay soak-replay-released
soak-replay: .venv/.installed-dev server
	$(SOAK)

# The same on the released code, which fails it. That code cannot unload a handler.
soak-replay-released: MODE = sometimes
soak-replay-released: HANDLERS = 60
soak-replay-released: .venv/.installed-dev released server
	cd $(dir $(RELEASED)) && PYTHONPATH=$(CURDIR) $(SOAK)

# The contract and fault tests, three times: on the oldest Redis and the oldest Valkey that Guild supports, and
# on the newest Valkey with a newer Python. To use your own programs:
#     make test-servers SERVERS=/usr/bin/redis-server NEWEST=/usr/bin/valkey-server OTHER_PYTHON=/usr/bin/python3.13
SERVERS := .tools/redis-7.0/bin/redis-server .tools/valkey-8/bin/valkey-server
NEWEST := .tools/valkey/bin/valkey-server
OTHER_PYTHON := .tools/python-3.13/bin/python
TESTS := tests/outbound tests/journal tests/handling tests/worker tests/client tests/api tests/streams tests/faults tests/released tests/broker/test_configs.py
CONDA := micromamba
FETCH = $(CONDA) create --yes --quiet --override-channels --channel conda-forge --prefix $(abspath $(@D)/..)

.PHONY: test-servers
test-servers: .venv/.installed-dev server $(SERVERS) $(NEWEST) $(OTHER_PYTHON)
	@for server in $(abspath $(SERVERS)); do \
		"$$server" --version && GUILD_REDIS_SERVER="$$server" $(BIN)/pytest -n $(LANES) $(TESTS) || exit 1; \
	done
	$(OTHER_PYTHON) -m venv --clear .tools/other-venv
	.tools/other-venv/bin/pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[dev]"
	GUILD_REDIS_SERVER=$(abspath $(NEWEST)) .tools/other-venv/bin/pytest -n $(LANES) $(TESTS)

.tools/redis-%/bin/redis-server:
	$(FETCH) redis-server=$*

.tools/valkey-8/bin/valkey-server:
	$(FETCH) valkey-server=8 || sh tests/support/debian_valkey.sh $(@D)/..

.tools/valkey/bin/valkey-server:
	$(FETCH) valkey-server

.tools/python-%/bin/python:
	$(FETCH) python=$*

# 100,000 and then 1,000,000 waiting handlers in one worker. For fewer: make bench-waiting ARGS="--waiting 20000"
.PHONY: bench-waiting
bench-waiting: .venv/.installed-dev server
	$(BIN)/python -m tests.bench.waiting $(ARGS)

# How long a lost worker's partitions go unserved. For a quick look: make bench-takeover ARGS="--rounds 1"
.PHONY: bench-takeover
bench-takeover: .venv/.installed-dev server
	$(BIN)/python -m tests.bench.takeover $(ARGS)

# One StateMap write at 500,000 items, against one at 500.
.PHONY: bench-maps
bench-maps: .venv/.installed-dev server
	$(BIN)/python -m tests.bench.maps $(ARGS)

# Two guilds exchange 10,000 messages through RemoteAgent, under kills: make exchange ARGS="--messages 2000 --kills 6"
.PHONY: exchange
exchange: .venv/.installed-dev server
	$(BIN)/python -m tests.services.exchange $(ARGS)

# The package in typescript/: its build, and then its linter, type checks and own tests.
.PHONY: typescript test-typescript
typescript: typescript/dist/index.js

test-typescript: typescript
	cd typescript && npm run --silent lint && npm test --silent

typescript/dist/index.js: typescript/node_modules/.installed typescript/tsconfig.json $(wildcard typescript/src/*.ts typescript/src/*/*.ts)
	cd typescript && npm run --silent build

typescript/node_modules/.installed: typescript/package.json | node
	cd typescript && npm install --no-audit --no-fund
	@touch $@

# The relay in TypeScript beside the one in Python. For a quick look: make bench-typescript ARGS="--rounds 1"
.PHONY: bench-typescript
bench-typescript: .venv/.installed-dev server typescript
	$(BIN)/python -m tests.bench.typescript $(ARGS)
