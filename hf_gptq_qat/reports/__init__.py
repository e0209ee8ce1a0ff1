"""Studies that run the quantizer several times, and their plots."""
