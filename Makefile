PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
OUT ?= out/demo
# For development only: the package itself takes torch 2.11 and later.
TORCH = torch==2.13.0

.PHONY: demo test lint

demo: .venv-demo/ready
	.venv-demo/bin/hf-gptq-qat quantize $(MODEL) $(OUT)
	.venv-demo/bin/python scripts/generate.py $(OUT) "What is the capital of France?"

test: .venv/ready
	.venv/bin/pytest -q

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/ready: EXTRAS = [test,lint]
.venv/ready .venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(TORCH) --editable ".$(EXTRAS)"
	touch $@
