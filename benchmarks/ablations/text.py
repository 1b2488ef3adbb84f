"""`nano`, twice as deep and with twice the heads, on text alone: for residuals, optimisers and balancing."""

from dataclasses import replace

from k3jax.config import PRESETS, Budget, Compute, Config, Evaluation, Evidence, Logging, Optimizer, Stage

config = Config(
    stages=(Stage(name="text", seq_len=128, share=1, evidence=Evidence(share=0, facts=8)),),
    preset="nano",
    model=replace(PRESETS["nano"].model, layers=8, heads=4, kda_head_width=16, content_key_width=16, value_width=16),
    budget=Budget(tokens=400 * 2048, batch_tokens=2048),
    optimizer=Optimizer(peak_lr=0.016, warmup=0.05),
    compute=Compute(remat="none"),
    evaluation=Evaluation(questions=1),
    logging=Logging(every_steps=1, report=False),
)
