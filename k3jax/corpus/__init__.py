"""From users' files to a prepared corpus: tokenised, deduplicated, split and shuffled. Nothing here imports JAX."""
