"""The four stages at 1/128 of their lengths: a few minutes on a laptop CPU.

So short a run learns retrieval only if it starts easy and dense, with much of the loss on answers.
"""

from k3jax.config import Budget, Compute, Config, Evaluation, Evidence, Logging, Stage

FEW_FACTS = Evidence(share=0.75, facts=8, symbols=16, answer_weight=0.5)
MORE_FACTS = Evidence(share=0.75, facts=16, symbols=16, answer_weight=0.5)

config = Config(
    stages=(
        Stage(name="64", seq_len=64, share=0.58, batch_tokens=2048, evidence=FEW_FACTS),
        Stage(name="512", seq_len=512, share=0.16, batch_tokens=2048, evidence=MORE_FACTS),
        Stage(name="2k", seq_len=2048, share=0.13, batch_tokens=8192, evidence=MORE_FACTS),
        Stage(name="8k", seq_len=8192, share=0.13, batch_tokens=8192, evidence=MORE_FACTS),
    ),
    preset="nano",
    workdir="runs/quickstart",
    budget=Budget(tokens=1_300_000),
    compute=Compute(remat="none"),
    evaluation=Evaluation(text_tokens=2**16),
    logging=Logging(every_steps=1),
)
