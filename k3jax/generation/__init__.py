"""Generation: chunked prefill, then a token at a time. Start reading at `generator.py`."""
