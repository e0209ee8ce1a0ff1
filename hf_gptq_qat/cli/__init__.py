"""The `hf-gptq-qat` command: arguments and printing."""
