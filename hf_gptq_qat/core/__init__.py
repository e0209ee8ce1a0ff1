"""The maths of quantization, in torch alone: no models, no files."""
