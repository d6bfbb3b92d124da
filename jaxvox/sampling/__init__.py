"""Sampling point-value pairs from a grid and a PRNG key. No I/O."""
