"""From work directories to one HTML page. Nothing in this package imports JAX."""
