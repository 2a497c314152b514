BUDGET ?= $(if $(filter check-gpu,$(MAKECMDGOALS)),paper,quick)
DEVICE ?= cuda
MINUTES ?= inf
OUT ?= gpu-check
ARGS ?=
PYTHON ?= $(shell command -v python3.11 || command -v python3.12 || command -v python3.13 || echo python3)

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4
STUDIES := $(basename $(notdir $(wildcard configs/study/*.yaml)))
REPRODUCE := $(addprefix reproduce-,$(STUDIES))
PLAN := $(addprefix plan-,$(STUDIES))

.PHONY: help install test test-slow test-manual lint bench check-gpu results $(REPRODUCE) $(PLAN)
.PRECIOUS: .venv/.extra-%

help:
	@PYTHONPATH=src $(PYTHON) -B -m ebmlab.studies.catalogue configs/study
	@echo 'make reproduce-<study>  run what one of these studies lacks, and print its table'
	@echo '                        BUDGET=smoke|quick|standard|paper  ARGS="key=value ..."'
	@echo 'make plan-<study>       say how long that would take, and what its seeds can detect'
	@echo 'make results            rebuild the tables and figures in results/ from its records'
	@echo 'make test               run the quick tests; ARGS go to pytest'
	@echo 'make test-slow          run the others: real processes, kills and the wheel'
	@echo 'make test-manual        run the commands in the manual, at the smoke budget'
	@echo 'make lint               run ruff and mypy'
	@echo 'make bench              time our fast paths beside their peers; BENCH=sampler for one'
	@echo 'make check-gpu          test and time a GPU, then run Tables 1 and 2 on it, into OUT'
	@echo '                        MINUTES=9 stops in time; DEVICE=cpu BUDGET=smoke rehearses it'
	@echo 'make install            build .venv, as every other target does on first use'

install: .venv/.installed

$(REPRODUCE): reproduce-%: .venv/.installed
	@$(BIN)/ebmlab reproduce $* budget=$(BUDGET) $(ARGS)

$(PLAN): plan-%: .venv/.installed
	@$(BIN)/ebmlab plan $* budget=$(BUDGET) $(ARGS)

reproduce-%:
	$(error there is no study $*. Choose one of: $(STUDIES))

plan-%:
	$(error there is no study $*. Choose one of: $(STUDIES))

reproduce-imitation plan-imitation: .venv/.extra-control
reproduce-backbones plan-backbones: .venv/.extra-hub
reproduce-table1-scale plan-table1-scale: .venv/.extra-hub

results: .venv/.installed
	@$(BIN)/python -m scripts.publish $(ARGS)
	@$(BIN)/python -m scripts.spreads

test test-slow test-manual: .venv/.extra-dev .venv/.extra-control .venv/.extra-dashboard .venv/.extra-hub .venv/.extra-tune

test:
	$(PYTEST) --dist=loadfile $(ARGS)

test-slow:
	$(PYTEST) --dist=loadfile -m slow $(ARGS)

test-manual:
	$(PYTEST) -m manual tests/manual $(ARGS)

lint: .venv/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

BENCH ?= *
bench: .venv/.extra-bench
	@for script in scripts/bench_$(BENCH).py; do $(BIN)/python $$script || exit 1; done

# It installs nothing, as it may have no network. With no .venv it takes the active environment.
check-gpu:
	@$(or $(wildcard $(BIN)/python),python3) -m scripts.check_gpu \
		--device $(DEVICE) --budget $(BUDGET) --minutes $(MINUTES) --out '$(OUT)' $(ARGS)

# Without Debian's python3-venv, a half-made environment is left, which would pass for done.
$(BIN)/python:
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or sys.exit("ebmlab needs Python 3.11 to 3.13: make PYTHON=/path/to/python")'
	$(PYTHON) -m venv .venv || { rm -f $@; exit 1; }

.venv/.installed: pyproject.toml setup.py constraints.txt $(shell find src -name '*.[ch]') | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/.extra-%: .venv/.installed
	$(INSTALL) '.[$*]'
	@touch $@
