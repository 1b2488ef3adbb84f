"""A cross-modal task in a few minutes on a laptop CPU: each key is in the text, and its value only in an image.

It starts with four symbols: with eight, a run may learn which values a row has, but never whose they are. The last
stage shows all eight values in each row, so that with its images blanked a model can still reach chance.
"""

from k3jax.config import Budget, Compute, Config, Evaluation, Evidence, Logging, Stage, Task


def pictures(facts: int, symbols: int) -> Evidence:
    task = Task(name="picture_recall", difficulty={"pixels": 28})
    return Evidence(share=1, tasks=(task,), facts=facts, symbols=symbols, answer_weight=0.8)


config = Config(
    stages=(
        Stage(name="64", seq_len=64, share=0.4, evidence=pictures(facts=3, symbols=4)),
        Stage(name="128", seq_len=128, share=0.4, evidence=pictures(facts=6, symbols=8)),
        Stage(name="512", seq_len=512, share=0.2, evidence=pictures(facts=8, symbols=8)),
    ),
    preset="nano",
    workdir="runs/multimodal",
    budget=Budget(tokens=1_600_000, batch_tokens=2048),
    compute=Compute(remat="none"),
    evaluation=Evaluation(text_tokens=2**16),
    logging=Logging(every_steps=1),
)
