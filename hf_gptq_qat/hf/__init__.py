"""The hooks that transformers calls, and nothing else."""
