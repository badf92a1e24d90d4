# Every target sets up what it needs in .venv. `make run ARGS="--port 9000"` passes options on.
# cuDNN's frontend has no build for a later Python than this one.
VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
VENV ?= .venv
BIN := $(VENV)/bin

# The extra that fits this machine's NVIDIA driver, or nothing without a GPU.
ifndef CUDA
CUDA := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk -F. 'NR == 1 && $$1 + 0 > 0 { print ($$1 >= 580 ? "cuda13" : "cuda12") }')
endif
comma := ,
RUN_EXTRAS := onnx$(if $(CUDA),$(comma)$(CUDA))
# Without a GPU, the tests still compile kernels and have cuDNN make plans.
DEV_EXTRAS := dev,$(or $(CUDA),cuda13)

.PHONY: run test lint install
.PRECIOUS: $(VENV)/installed-%

run: $(VENV)/installed-$(RUN_EXTRAS)
	$(BIN)/convtune serve $(ARGS)

test: $(VENV)/installed-$(DEV_EXTRAS)
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/installed-$(DEV_EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed-$(RUN_EXTRAS)

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[$*]"
	touch $@

$(BIN)/pip:
	@$(PYTHON) --version || { echo "convtune needs Python $(VERSION): install it, or pass PYTHON=its/path"; false; }
	$(PYTHON) -m venv $(VENV)
