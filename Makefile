PYTHON ?= python3
BIN := .venv/bin
# SBX depends on dm-tree, which has no build for Python 3.15, so `make speed` has a separate environment.
BASELINE_PYTHON ?= python3.14
SPEED_BIN := .venv-speed/bin

.PHONY: run test test-all lint pytest sync speed gpu-check

run: .venv/installed
	$(BIN)/python p2p_mpc.py --env-id InvertedPendulum-v4 --total-timesteps 2500

test: .venv/installed
	$(MAKE) -j 2 lint pytest

test-all: .venv/installed
	$(MAKE) test PYTEST_FLAGS=--slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal $(PYTEST_FLAGS)

sync: .venv/installed
	$(BIN)/python tools/sync.py

# Installs nothing, so it needs no network. It uses .venv if there is one, and otherwise $(PYTHON).
GPU_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu-check:
	$(GPU_PYTHON) -c "import torch; print(torch.cuda.get_device_name())"
	$(GPU_PYTHON) -m pytest -q -n 5 tests/test_gpu.py
	$(GPU_PYTHON) -m benchmarks.speed.gpu

speed: .venv-speed/installed
	$(SPEED_BIN)/python -m benchmarks.speed.parts
	$(SPEED_BIN)/python -m benchmarks.speed.whole_run

VERSION_ERROR := error: .venv needs Python 3.15 or later. Delete it, then add PYTHON=python3.15 to this command.
.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 15) and "$(VERSION_ERROR)")'
	$(BIN)/pip install -q -r requirements.txt
	touch $@

# mbrl-lib's pinned dependencies no longer install, so it is installed without them.
.venv-speed/installed: requirements.txt Makefile
	$(BASELINE_PYTHON) -m venv .venv-speed
	$(SPEED_BIN)/pip install -q -r requirements.txt hydra-core==1.3.8 termcolor==3.4.0 sbx-rl==0.28.0
	$(SPEED_BIN)/pip install -q --no-deps mbrl==0.2.0
	touch $@
