"""The four stages at 1/128 of their lengths: a few minutes on a laptop CPU.

So short a run learns retrieval only if it starts easy and dense: few facts, with most of the loss on answers.
"""

from k3jax.config import Budget, Compute, Config, Evaluation, Evidence, Logging, Optimizer, Stage, Task

WARM_UP = Task(name="warm_up", kind="recall", facts=4, weight=3)
FEW_FACTS = Evidence(share=1, tasks=(WARM_UP, Task(name="recall")), facts=8, symbols=16, answer_weight=0.7)
MORE_FACTS = Evidence(share=0.75, facts=16, symbols=16, answer_weight=0.3)

config = Config(
    stages=(
        Stage(name="64", seq_len=64, share=0.33, evidence=FEW_FACTS),
        Stage(name="512", seq_len=512, share=0.33, evidence=MORE_FACTS),
        Stage(name="2k", seq_len=2048, share=0.16, evidence=MORE_FACTS),
        Stage(name="8k", seq_len=8192, share=0.18, evidence=MORE_FACTS),
    ),
    preset="nano",
    workdir="runs/quickstart",
    budget=Budget(tokens=1_400_000, batch_tokens=2048),
    optimizer=Optimizer(peak_lr=1e-2),
    compute=Compute(remat="none"),
    evaluation=Evaluation(text_tokens=2**16),
    logging=Logging(every_steps=1),
)
