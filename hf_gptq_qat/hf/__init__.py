"""Where we meet transformers: the hooks that it calls, and the functions that hand a model to it and back."""
