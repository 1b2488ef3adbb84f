"""A cross-modal task in a few minutes on a laptop CPU: each key is in the text, and its value only in an image.

Evaluation also reports the accuracy with the images blanked. The last stage shows all eight values in each row,
so that a model that sees none of them can still reach chance.
"""

from k3jax.config import Budget, Compute, Config, Data, Evaluation, Evidence, Logging, Stage, Task


def pictures(facts: int) -> Evidence:
    task = Task(name="picture_recall", difficulty={"pixels": 28})
    return Evidence(share=1, tasks=(task,), facts=facts, symbols=8, answer_weight=0.5)


config = Config(
    stages=(
        Stage(name="64", seq_len=64, share=0.5, evidence=pictures(3)),
        Stage(name="128", seq_len=128, share=0.3, evidence=pictures(6)),
        Stage(name="512", seq_len=512, share=0.2, evidence=pictures(8)),
    ),
    preset="nano",
    workdir="runs/multimodal",
    budget=Budget(tokens=1_600_000, batch_tokens=2048),
    data=Data(held_out=0.05),
    compute=Compute(remat="none"),
    evaluation=Evaluation(text_tokens=2**16),
    logging=Logging(every_steps=1),
)
