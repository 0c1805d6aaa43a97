# Needs Python 3.11+ and make. Give Snakemake arguments as in: make ARGS="paper --config seed=1"
PYTHON ?= python3
ARGS ?=
AGAINST ?=

BIN := .venv/bin
ENV := .venv/.installed
AISIMULATE := .venv-aisimulate/bin/aisimulate
LITELLM := .venv-litellm/bin/litellm
KUBECTL := .venv-kubernetes/bin/kubectl
KEDA := .venv-keda/.installed
UV_INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
# Or every job and every test's process would compile what it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: all env quick report test test-vllm test-litellm test-kubernetes test-server-gpu test-wheel test-slurm vllm-traces lint expected bench bench-server bench-aisimulate lock lock-vllm clean

all: $(ENV)
	$(BIN)/snakemake --cores all $(ARGS)

env: $(ENV)

# uv is several times faster than pip, but ignores pip's settings, so pip is the fallback.
# Bytecode is compiled now, or the first jobs would each pay for it.
$(ENV): envs/requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "loratwin needs Python 3.11 or newer. Name one: make PYTHON=python3.12"; exit 1; }
	@echo "Installing into .venv/, which takes a minute or two."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c envs/requirements.txt uv
	$(UV_INSTALL) --compile-bytecode -r envs/requirements.txt -e . || \
		$(BIN)/python -m pip install --quiet -r envs/requirements.txt -e .
	$(BIN)/python -m loratwin.cli.precompile
	touch $@
	@echo "Installed. For the snakemake and loratwin commands: . .venv/bin/activate"

quick: $(ENV)
	$(BIN)/snakemake --cores all $(ARGS) --configfile workflow/quick.yaml

report: all
	$(BIN)/snakemake $(ARGS) --report report.html

# After an edit of the twin, each worker would compile it. They fill the cores, so further threads
# would only spin. conftest.py orders the files.
test: lint
	$(BIN)/python -m loratwin.cli.precompile
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# One test at a time: a live profile needs the machine to itself. See docs/maintaining.md.
test-vllm: $(ENV)
	$(BIN)/python -m loratwin.measure.environments --for-tests
	$(BIN)/pytest -m vllm $(ARGS)

# Starts two CPU servers with a plan's serve.sh, and the real LiteLLM proxy before them.
test-litellm: $(ENV) $(LITELLM)
	$(BIN)/python -m loratwin.measure.environments --for-tests
	$(BIN)/pytest -m litellm tests/plan

$(LITELLM): envs/litellm.txt | $(ENV)
	$(PYTHON) -m venv .venv-litellm
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv-litellm -r $<
	touch $@

# Starts etcd, kube-apiserver and its controllers on loopback. It needs micromamba.
test-kubernetes: $(ENV) $(KUBECTL) $(KEDA)
	$(BIN)/pytest -m kubernetes tests/kubernetes $(ARGS)

$(KUBECTL):
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venv-kubernetes" --override-channels \
		--channel conda-forge kubernetes-server=1.34 kubernetes-client=1.34 etcd

$(KEDA): envs/keda.txt | $(ENV)
	$(PYTHON) -m venv --without-pip .venv-keda
	$(BIN)/uv pip install --quiet --python .venv-keda -r $<
	touch $@

# Builds the 8 GB environment that profiles a GPU, and needs no GPU. See docs/maintaining.md.
test-server-gpu: $(ENV)
	$(BIN)/pytest -m server_gpu tests/measure/gpu_env

# Installs the package outside the checkout, from a wheel and from the last commit.
test-wheel: $(ENV)
	$(BIN)/pytest -m wheel tests/install

# Needs root and Slurm's daemons, which it runs in namespaces of its own. See docs/maintaining.md.
test-slurm: $(ENV)
	$(BIN)/pytest -m slurm tests/slurm

vllm-traces: $(ENV)
	cd tests && ../$(BIN)/python -m support.vllm_cases
	cd tests && ../$(BIN)/python -m support.vllm_loads

lint: $(ENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check Snakefile workflow
	$(BIN)/snakemake --lint

expected: $(ENV)
	$(BIN)/snakemake --cores all snapshot paper
	rm -rf results/expected
	cp -R results/snapshot results/expected
	rm -f results/expected/.snakemake_timestamp
	cp results/studies/*.png results/studies/*.md results/expected/studies
	cp results/h100-64gb-llama-3.1-8b/figures/*.png results/expected/h100-64gb-llama-3.1-8b
	cp results/cpu-micro-llama/figures/fig7.png results/expected/cpu-micro-llama

# `make bench AGAINST=COMMIT` also times that commit's twin and planner, in turns with this one.
# The comparison with aisimulate runs once `make bench-aisimulate` has built its 1.3 GB environment.
bench: $(ENV)
	$(BIN)/python benchmarks/speed.py $(if $(AGAINST),--against $(AGAINST))
	$(BIN)/python benchmarks/planning.py $(if $(AGAINST),--against $(AGAINST))
	@if [ -x $(AISIMULATE) ]; then echo; $(BIN)/python benchmarks/against_aisimulate.py $(AISIMULATE); \
	else echo; echo "To time NVIDIA's aisimulate too: make bench-aisimulate"; fi

# A plan's latencies on the real CPU server. It needs the machine to itself.
bench-server: $(ENV)
	$(BIN)/python benchmarks/real_server.py

bench-aisimulate: $(ENV) $(AISIMULATE)
	$(BIN)/python benchmarks/against_aisimulate.py $(AISIMULATE)

$(AISIMULATE): envs/aisimulate.txt | $(ENV)
	$(PYTHON) -m venv .venv-aisimulate
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv-aisimulate -r $<
	touch $@

# Keeps the versions already pinned. Raise them with: make lock ARGS=--upgrade
lock: | $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev \
		--no-header --no-annotate pyproject.toml --output-file envs/requirements.txt $(ARGS)

lock-vllm: | $(BIN)/uv
	for wanted in envs/vllm/*.in envs/litellm.in envs/keda.in; do \
		$(BIN)/uv pip compile --quiet --python-version 3.11 --python-platform x86_64-manylinux_2_28 \
			--no-header --no-annotate $$wanted --output-file $${wanted%.in}.txt $(ARGS) || exit 1; \
	done

$(BIN)/uv:
	$(MAKE) env

clean:
	find results -mindepth 1 -maxdepth 1 ! -name expected -exec rm -rf {} +
	rm -rf .snakemake report.html
