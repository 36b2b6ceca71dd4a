# Each target does its own set-up.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
TORCH := $(shell sed -n 's/^ARG TORCH=//p' Containerfile)

# `make demo CONTEXT=name REGISTRY=...` runs in a cluster of yours instead of the sandbox.
CONTEXT ?=
REGISTRY ?=
PULL_SECRET ?=
# What builds and pushes the images: docker if it is running, else the sandbox's own builder. podman works too.
ENGINE ?= $(shell docker info >/dev/null 2>&1 && echo docker)
# Any of operator, runtime-cpu and runtime. All three unless given.
IMAGES ?=

OPERATOR_BENCHMARKS := bench-rollback bench-simulation bench-refusals bench-collapse bench-scale bench-failover

option = $(if $2,--$1 '$2')
CHECK_PYTHON = $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Set PYTHON to Python 3.11 or later.")'
IMAGE_OPTIONS = $(call option,registry,$(REGISTRY)) $(call option,engine,$(ENGINE)) $(IMAGES)

ifneq ($(filter push,$(MAKECMDGOALS)),)
$(if $(REGISTRY),,$(error Say where to push, as in: make images push REGISTRY=ghcr.io/team))
endif

.PHONY: install demo meltdown soak can-run-demo test test-slow test-docs test-gpu lint bench bench-models bench-learning bench-serving bench-gateway bench-telemetry bench-pool bench-parallel bench-accuracy bench-int8 bench-host bench-redaction bench-plan bench-timing bench-gpu $(OPERATOR_BENCHMARKS) images push
.NOTPARALLEL:

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt Containerfile
	@$(CHECK_PYTHON)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@# Where pip's sources have torch's CPU build, as in CI, take it. PyPI has only the CUDA build, which comes next.
	$(BIN)/pip install --no-deps torch==$(TORCH)+cpu 2>/dev/null || true
	$(BIN)/pip install --constraint constraints.txt --editable '.[all,dev]'
	@touch $@

demo: can-run-demo install
	$(BIN)/specfleet demo $(call option,context,$(CONTEXT)) $(call option,registry,$(REGISTRY)) $(call option,pull-secret,$(PULL_SECRET))

# Refuses before the minutes that `install` takes.
can-run-demo:
	@$(CHECK_PYTHON)
	@$(if $(CONTEXT),,PYTHONPATH=operator $(PYTHON) -m specfleet_sandbox.host)

# Two halves share the machine, and then the tests that depend on timing have it to themselves.
test: lint
	$(MAKE) --jobs=2 --output-sync=target --file=tests/halves.mk PYTEST=$(BIN)/pytest
	$(BIN)/pytest -m alone

# What takes too long for every change: real weights, every GPU tiling, the operator's slow checks, and longer fuzzing.
test-slow: install
	SPECFLEET_SLOW_TESTS=1 $(BIN)/pytest tests/checks/test_golden_model.py tests/runtime/models/test_families.py tests/runtime/models/test_real_weights.py tests/runtime/models/test_fp8_activations.py tests/kernels/compiled tests/kernels/gpu/test_attention.py tests/runtime/server/ports/test_openapi.py tests/runtime/server/test_resume.py tests/runtime/server/outputs/test_replay.py \
		$(shell find tests -name test_fuzz.py -o -name test_self_check.py) tests/cli/test_flags.py tests/kernels/gpu/test_dry_run.py \
		tests/runtime/spec_decode/pool/test_hang.py tests/runtime/kv_cache tests/runtime/loading/stores tests/runtime/distributed tests/cluster/test_gates.py tests/cluster/test_pipeline.py tests/cluster/test_nodes.py tests/sandbox/test_ipv6.py \
		tests/gateway/test_mirror.py tests/cluster/test_mirroring.py tests/kernels/test_cpu.py \
		tests/cluster/test_node_faults.py tests/cluster/test_platforms.py tests/sandbox/test_ipv6_ranks.py tests/benchmarks/test_soak_references.py \
		tests/operator/controller/test_manager.py tests/runtime/models/test_real_sizes.py tests/runtime/spec_decode/drafters/test_mtp.py \
		tests/benchmarks/test_learning_bench.py $(patsubst %,tests/operator/real_pods/test_%.py,learning long_stream no_spare_gpu synthetic_probes secured_gateway)

# Every block of the manual that can run here, those too slow for `test` included.
test-docs: install
	SPECFLEET_SLOW_TESTS=1 $(BIN)/pytest tests/docs

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs a GPU, and only torch, triton, transformers and pytest in $(PYTHON). -P keeps this folder off the import path,
# where transformers would take kernels/ for the package of that name.
test-gpu:
	TRITON_INTERPRET=0 $(PYTHON) -P -m pytest tests/kernels/gpu

bench: install
	@PYTHONPATH=benchmarks $(BIN)/python -uPm cpu_bench $(SECTIONS) $(call option,prompts,$(PROMPTS)) \
		$(addprefix --peer=,$(PEER)) $(addprefix --f16-peer=,$(F16_PEER)) $(call option,weights,$(WEIGHTS)) $(OPTIONS)

bench-int8: install
	@PYTHONPATH=benchmarks $(BIN)/python -uPm cpu_bench.formats $(call option,prompts,$(PROMPTS)) $(OPTIONS)

bench-models: install
	@PYTHONPATH=benchmarks:tests/support $(BIN)/python -uPm model_bench $(SECTIONS)

bench-learning: install
	@PYTHONPATH=benchmarks $(BIN)/python -uPm learning_bench $(SECTIONS) $(call option,minutes,$(MINUTES)) $(OPTIONS)

bench-serving: install
	@PYTHONPATH=benchmarks $(BIN)/python -uPm serving_bench $(SECTIONS)

bench-gateway: install
	@PYTHONPATH=benchmarks:tests/support $(BIN)/python -uPm gateway_bench $(SECTIONS)

bench-timing: install
	@PYTHONPATH=benchmarks:tests/support $(BIN)/python -uPm timing $(SECTIONS)

bench-pool: install
	@PYTHONPATH=benchmarks $(BIN)/python -uPm pool_bench $(OPTIONS)

bench-telemetry: install
	@PYTHONPATH=benchmarks:tests/support $(BIN)/python -uPm telemetry_bench $(SECTIONS)

bench-parallel: install
	@PYTHONPATH=benchmarks:tests/support $(BIN)/python -uPm parallel_bench $(SECTIONS) $(OPTIONS)

bench-accuracy: install
	@$(BIN)/python -uP benchmarks/accuracy.py $(call option,weights,$(WEIGHTS)) $(OPTIONS)

bench-host: install
	@PYTHONPATH=benchmarks:tests/support $(BIN)/python -uP benchmarks/host_step.py

bench-plan: install
	@PYTHONPATH=benchmarks $(BIN)/python -uP benchmarks/roofline.py

bench-redaction: install
	@PYTHONPATH=benchmarks $(BIN)/python -uPm redaction_bench $(call option,prompts,$(PROMPTS)) $(OPTIONS)

bench-gpu:
	TRITON_INTERPRET=0 PYTHONPATH=crds:kernels:operator:runtime:benchmarks $(PYTHON) -P -m gpu_bench

$(OPERATOR_BENCHMARKS): bench-%: install
	@PYTHONPATH=benchmarks:tests/support $(BIN)/python -uPm operator_bench.$*
	@test $* != simulation || PYTHONPATH=benchmarks $(BIN)/python -uPm operator_bench.mirror_simulation

meltdown: install
	@PYTHONPATH=benchmarks $(BIN)/python -uPm meltdown

soak: install
	@PYTHONPATH=benchmarks:tests/support $(BIN)/python -uPm soak $(call option,minutes,$(MINUTES)) $(OPTIONS)

images: install
	$(BIN)/specfleet images build $(IMAGE_OPTIONS)

push: install
	$(BIN)/specfleet images push $(IMAGE_OPTIONS)
