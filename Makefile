PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# Notebook kernels start the first python on the path.
export PATH := $(BIN):$(PATH)

DATA ?=
NOISE ?=
MINUTES ?=
WORK ?=
export DATA NOISE WORK

.PHONY: install demo quick test bench kaggle-check

install: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	.venv/bin/kitlib demo --work "$$WORK" --data "$$DATA" --noise "$$NOISE" $(if $(MINUTES),--minutes $(MINUTES))

# The tests that start no notebook and train next to nothing.
QUICK := tests/competition tests/files tests/inference tests/models/test_models.py tests/training/test_loader.py \
	tests/experiments/test_identity.py tests/ensemble/test_members.py

quick: install
	.venv/bin/ruff check .
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist loadfile $(QUICK)

test: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist loadfile

bench: install
	.venv/bin/python tests/benchmarks/inference.py $(if $(SOUNDSCAPES),"$(SOUNDSCAPES)")
	.venv/bin/python tests/benchmarks/training.py
	.venv/bin/python tests/benchmarks/gpu.py
	.venv/bin/python tests/benchmarks/growth.py
	.venv/bin/python tests/benchmarks/presence.py

kaggle-check: install
	bash tests/kaggle_like.sh
	.venv/bin/python tests/benchmarks/backbones.py
