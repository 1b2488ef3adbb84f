"""The plan that a run prints before it starts."""

import jax
from tabulate import tabulate

from k3jax.config import Config, Optimizer
from k3jax.config.loading import flatten
from k3jax.config.timeline import Phase, Timeline
from k3jax.data.epochs import describe_epochs
from k3jax.optim.schedule import learning_rate
from k3jax.planning.chips import GIB
from k3jax.training.job import Job
from k3jax.training.resuming import Resumption, spell
from k3jax.units import count, duration

SLOW_SECONDS = 3600
RECIPE = {
    "model.residuals": "attention",
    "optimizer.by_head": True,
    "optimizer.balancing": "quantile",
    "evidence_rows": True,
}


def facts(job: Job) -> dict[str, str]:
    config, blueprint, tokenizer = job.config, job.blueprint, job.pipeline.tokenizer
    model, compute, device = config.model, blueprint.compute, jax.devices()[0]
    mla_layers = len(model.mla_layers)
    source = " ".join(config.data.all_paths) or "Python's standard library"
    interpreted = " (interpreted)" if compute.interpret else ""
    tower = f", vision {compute.vision_attention_backend}" if model.vision else ""
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    parts = [", a vision tower"] * bool(model.vision) + [", multi-token prediction"] * bool(config.mtp_weight)
    ablations = {"Ablations": ", ".join(changed)} if (changed := _ablations(config)) else {}
    return {
        "Model": f"{config.preset}: {model.layers} layers ({model.layers - mla_layers} KDA, {mla_layers} MLA), "
        f"width {model.width}, {model.experts_per_token} of {model.experts} experts a token{''.join(parts)}",
        "Parameters": f"{blueprint.parameters:,}, of which {blueprint.active_parameters:,} active a token",
        "Devices": f"{jax.device_count()} x {device.device_kind}{hosts}, {blueprint.dtype}",
        "Kernels": f"KDA {compute.kda_backend}, convolution {compute.convolution_backend}, "
        f"residuals {compute.residuals_backend}, attention {compute.attention_backend}, "
        f"experts {compute.experts_backend}, loss {compute.loss_backend}{tower}{interpreted}",
        "Optimiser": f"{config.optimizer.name}, peak rate {config.optimizer.peak_lr:g}",
        "Data": source,
        "Tokenizer": f"{tokenizer.name}, with a vocabulary of {model.vocab_size:,}",
        **ablations,
    }


def _ablations(config: Config) -> list[str]:
    settings = flatten(config)
    return [f"{name}={settings[name]}" for name, usual in RECIPE.items() if settings[name] != usual]


def describe(job: Job) -> str:
    seconds = {phase: job.work(phase, steps) for phase, steps in job.timeline.between(0, job.timeline.steps).items()}
    stages = [_stage_row(job, phase, time) for phase, time in seconds.items()]
    notes = ["Times are rough estimates, with evaluation and without compilation."]
    notes += [
        f"Later, {choice.refusal}."
        for phase, choice in job.choices.items()
        if choice.refusal and phase.last_step > job.timeline.goal
    ]
    if (
        jax.default_backend() == "cpu"
        and sum(t for p, t in seconds.items() if p.last_step <= job.timeline.goal) > SLOW_SECONDS
    ):
        notes.append("This is slow on a CPU. For the same four stages in minutes, use --config=quickstart.py.")
    heading = facts(job) | {"Workdir": str(job.workdir)}
    tables = tabulate(heading.items(), tablefmt="plain"), tabulate(stages, "keys", disable_numparse=True)
    return "\n\n".join([*tables, describe_epochs(job.pipeline, job.timeline.phases), "\n".join(notes)]) + "\n"


def describe_start(config: Config, resumption: Resumption, step: int) -> str:
    if resumption.goes_back:
        lines = [f"Going back from step {resumption.contents.steps[-1]} to step {step}."]
    elif resumption.steps:
        lines = [f"Resuming from step {step}."]
    else:
        source = config.start.weights
        lines = [f"Starting from the weights of {source}." if source else "Starting from new weights."]
    lines += [f"  {name} was {old}, and is now {new}" for name, (old, new) in resumption.changes.items()]
    if ahead := tuple(steps for steps in resumption.skipped if steps[-1] > step):
        lines.append(f"Skipping steps {spell(ahead)}.")
    return "\n".join([*lines, "Compiling."])


def _stage_row(job: Job, phase: Phase, seconds: float) -> dict[str, str]:
    placement = job.placement(phase)
    empty = placement.micro_batches * placement.groups * placement.rows - phase.rows
    return {
        "stage": phase.stage.name,
        "seq_len": f"{phase.stage.seq_len:,}",
        "steps": f"{phase.steps:,}",
        "rows": f"{phase.rows:,}" + (f" (+{empty} empty)" if empty else ""),
        "micro-batches": str(placement.micro_batches),
        "mesh": str(placement.degrees),
        "remat": placement.remat,
        "GiB": f"{job.choices[phase].bytes / GIB:.1f}",
        "tokens": count(phase.tokens),
        "evidence": f"{phase.stage.evidence.share:.0%}",
        "learning rate": " to ".join(f"{rate:.1e}" for rate in _rates(job.config.optimizer, job.timeline, phase)),
        "time": duration(seconds) if job.timeline.start < phase.last_step <= job.timeline.goal else "not in this run",
    }


def _rates(optimizer: Optimizer, timeline: Timeline, phase: Phase) -> list[float]:
    """Of its first and last step, with the peak between them if the warm-up ends there."""
    start, end = phase.tokens_after(phase.steps_before + 1), phase.tokens_after(phase.last_step)
    peak = [optimizer.peak_lr] if start < optimizer.warmup * timeline.tokens < end else []
    return [learning_rate(optimizer, start, timeline.tokens), *peak, learning_rate(optimizer, end, timeline.tokens)]
