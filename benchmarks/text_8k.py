"""Rows of 8,192 tokens of text alone, for timing a preset's step."""

from k3jax.config import Budget, Config, Evidence, Stage

config = Config(
    stages=(Stage(name="8k", seq_len=8192, share=1, evidence=Evidence(share=0)),), budget=Budget(batch_tokens=2**18)
)
