"""The installed config files, and the stages that the four stage files share.

The lengths are Kimi K3's. The shares of the tokens, the upsampling and the evidence rows are ours.
"""

from k3jax.config import Evidence, Stage, Task, Upsampling


def all_tasks(*, key_length: int, hops: int, writes: int, most: int) -> tuple[Task, ...]:
    """The whole family. Its pictures are few and small: at most 256 patches a row."""
    return (
        Task(name="recall", difficulty={"key_length": 1}),
        Task(name="near_miss", kind="recall", difficulty={"key_length": key_length}),
        Task(name="chain", difficulty={"hops": hops}),
        Task(name="latest", difficulty={"writes": writes}),
        Task(name="count", difficulty={"most": most}),
        Task(name="order"),
        Task(name="parts", difficulty={"percent": 25, "overlap": 16}),
        Task(name="picture_recall", facts=16, difficulty={"pixels": 56}),
        Task(name="picture_chain", facts=9 - hops, difficulty={"hops": hops, "pixels": 56}),
        Task(name="picture_count", facts=16, difficulty={"most": 4, "pixels": 28}),
        Task(name="motion", facts=16, difficulty={"frames": 4, "pixels": 28}),
    )


EASY = all_tasks(key_length=2, hops=2, writes=3, most=4)
MEDIUM = all_tasks(key_length=3, hops=3, writes=4, most=6)
HARD = all_tasks(key_length=3, hops=4, writes=6, most=8)

K3_STAGES = (
    Stage(name="8k", seq_len=8192, share=0.80, evidence=Evidence(share=0.05, tasks=EASY)),
    Stage(
        name="64k",
        seq_len=65_536,
        share=0.15,
        evidence=Evidence(share=0.1, tasks=MEDIUM),
        long_documents=Upsampling(min_tokens=8192, factor=2),
    ),
    Stage(
        name="256k",
        seq_len=262_144,
        share=0.03,
        evidence=Evidence(share=0.25, facts=56, tasks=HARD),
        long_documents=Upsampling(min_tokens=65_536, factor=4),
    ),
    Stage(
        name="1m",
        seq_len=1_048_576,
        share=0.02,
        evidence=Evidence(share=0.25, facts=56, tasks=HARD),
        long_documents=Upsampling(min_tokens=65_536, factor=8),
    ),
)
