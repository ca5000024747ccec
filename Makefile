# Every target does its own set-up, into .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
CONTAINERS ?= docker
IMAGE ?= vaikit
EXTRAS ?= tensorflow
PHOTOGRAPHS ?= imagenet-sample-images

BIN := .venv/bin
VENV := .venv/.installed
BOARD := .venv-board/.installed

.PHONY: help install demo test test-pytorch test-odd test-zoo lint bench bench-accuracy bench-transformers docker lock

help:  ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 20

install: $(VENV)  ## Install vaikit and its development tools into .venv

$(VENV): pyproject.toml requirements.lock
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable '.[dev]'
	$(BIN)/python -m compileall -q vaikit arch transforms
	touch $@

# A board's Python, with packages of its age. The tests of run.py skip without it.
$(BOARD): tests/ship/board/requirements.txt
	-python=$$(.ci/find-python39) && $$python -m venv .venv-board && \
		.venv-board/bin/python -m pip install --quiet --requirement $< && touch $@

demo: $(VENV)  ## Build, compile and run the speech example
	$(BIN)/python examples/speech.py

test: $(VENV) $(BOARD)  ## Run the tests
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# PyPI's PyTorch for x86 Linux brings gigabytes of CUDA. To avoid that, install the CPU build into .venv first.
test-pytorch: $(VENV)  ## Install PyTorch, and run the tests that need it
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable '.[torch]' torch==2.13.0
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/pytorch/test_*.py

test-odd: $(VENV)  ## Hold 2,000 seeded graphs with odd attributes to onnxruntime and Keras
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.odd_graphs onnx 0 1500
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.odd_graphs keras 0 500

test-zoo: $(VENV) $(BOARD)  ## Run the slow tests: full-size networks, installing, and many random graphs
	$(BIN)/python -m pytest -m slow

lint: $(VENV)  ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p vaikit
	$(BIN)/lint-imports

bench: $(VENV)  ## Compile time and memory, then cycles beside AMD's compiler
	$(BIN)/python -m benchmarks.compile_speed
	$(BIN)/python -m benchmarks.cycles
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.host_estimate build/host_estimate

bench-accuracy: $(VENV)  ## Accuracy beside AMD's quantizer
	$(BIN)/python -m benchmarks.accuracy

# This needs espeak-ng and Debian's pocketsphinx-testdata. The note on test-pytorch holds here too.
bench-transformers: $(VENV)  ## Whisper and DINOv2: accuracy, host time and compile; PHOTOGRAPHS names a folder of JPEGs
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable '.[torch]' transformers
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.transformers_end_to_end \
		--photographs '$(PHOTOGRAPHS)' $(CASES)

docker:  ## Build the image; BASE names another base image, and EXTRAS= leaves TensorFlow out
	$(CONTAINERS) build --file docker/Dockerfile --tag $(IMAGE) --build-arg EXTRAS=$(EXTRAS) \
		$(if $(BASE),--build-arg BASE=$(BASE)) .

lock: $(VENV)  ## Resolve requirements.lock again, keeping the versions that still fit
	$(BIN)/uv pip compile pyproject.toml --quiet --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate --output-file requirements.lock
