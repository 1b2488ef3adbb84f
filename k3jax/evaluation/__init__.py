"""Measures a model on held-out data. `results` and `saved` need no JAX."""
