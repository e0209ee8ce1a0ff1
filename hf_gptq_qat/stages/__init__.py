"""One method a file. Each turns float weights into `QuantizedWeight`s, and none imports another."""
