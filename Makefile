# `make demo`, `make test`, `make test-full`, `make test-gpu`, `make lint` and `make bench`. Each first installs into
# .venv what it needs. To use an environment of your own instead, pass PYTHON=python3.
VENV := .venv
PYTHON ?= $(VENV)/bin/python
READY := $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/.installed)
# Installed first, so that you can choose the build: TORCH='torch --index-url ...'.
TORCH ?= torch==2.13.0
# The drafters' own implementations and a writer of quantised checkpoints, which the tests compare with. Their pinned
# dependencies are not needed.
ORACLES := dflash==0.1.0 specforge==0.2.0 compressed-tensors==0.21.0 loguru==0.8.0
# The compiler that PyTorch's build for V100s brings, so that the tests see the kernels that their owners get.
NVRTC := nvidia-cuda-nvrtc-cu12==12.6.77
# Most tests are one busy thread, so two files run at a time. Many start processes, which share cached bytecode.
ON_CPU = CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
	$(PYTHON) -m pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-full test-gpu lint bench

demo: $(READY)
	$(PYTHON) -m enfilade.launch generate HuggingFaceTB/SmolLM2-135M-Instruct --pp 2 --share-gpus \
		--speculative-config '{"method": "ngram", "num_speculative_tokens": 4}' \
		--chat --prompt 'Explain in three sentences why the sky is blue.' --temperature 0 --max-tokens 96

test: $(READY)
	$(ON_CPU) -m 'not full and not gpu' $(ARGS)

test-full: $(READY)
	$(ON_CPU) -m 'full and not gpu' $(ARGS)

test-gpu: $(READY)
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-gpu needs a CUDA card")'
	$(PYTHON) -m pytest -m 'not gpu and not full' tests/kernels $(ARGS)
	$(PYTHON) -m pytest -m gpu $(ARGS)

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(dir $(shell command -v $(PYTHON)))lint-imports --no-logo --no-cache

bench: $(READY)
	$(PYTHON) -m enfilade.launch bench all --out docs/figures --page docs/performance.md --headline README.md $(ARGS)

$(VENV)/.installed: pyproject.toml
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet $(TORCH)
	$(PYTHON) -m pip install --quiet $(NVRTC) --editable '.[dev,serve,data]'
	$(PYTHON) -m pip install --quiet --no-deps $(ORACLES)
	touch $@
