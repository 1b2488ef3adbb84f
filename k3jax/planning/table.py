"""A plan, as the command prints it."""

from typing import Any

import humanize
from tabulate import tabulate

from k3jax.parallel.mesh import Degrees
from k3jax.planning.chips import GIB
from k3jax.units import count, duration


def as_text(plan: dict[str, Any]) -> str:
    columns = [_column(stage) for stage in plan["stages"]]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    title = (
        f"{plan['model']}: {plan['parameters']:,} parameters, on {plan['devices']:,} x {plan['hardware']} "
        f"with {plan['usable_bytes'] / GIB:.1f} GiB usable each"
    )
    if plan["vision_parameters"]:
        title += f"\nThe text model has {plan['text_parameters']:,}, and vision {plan['vision_parameters']:,}."
    if plan["mtp_weight"]:
        title += "\nMulti-token prediction is on. Its layer counts in memory and time, but not among the parameters."
    notes = [plan["assumptions"], *(f"Does not fit: {s['refusal']}." for s in plan["stages"] if s["refusal"])]
    return "\n\n".join([title, tabulate(rows, "firstrow", disable_numparse=True, preserve_whitespace=True), *notes])


def _column(stage: dict[str, Any]) -> dict[str, str]:
    seconds, pipeline = stage["estimated_step_seconds"], stage["estimated_pipeline"]
    gain = f"{pipeline['speed_up']:.2f}x at depth {pipeline['depth']}" if pipeline["speed_up"] > 1 else "no gain"
    return {
        "stage": stage["name"],
        "tokens a row": f"{stage['seq_len']:,}",
        "mesh": str(Degrees(**stage["mesh"])).replace(" ", "\n").replace("one\n", "one "),
        "micro-batches": f"{stage['micro_batches']} of {stage['tokens_per_device']:,} a device",
        "room for patches": f"{stage['patches_per_device']:,} a device",
        "remat": stage["remat"],
        "global batch": count(stage["batch_tokens"]),
        "steps": f"{stage['steps']:,}",
        "GiB a device": f"{stage['bytes_per_device'] / GIB:.1f}" + ("" if stage["fits"] else " (too much)"),
        **{f"  {kind}": f"{size / GIB:.1f}" for kind, size in stage["memory"].items()},
        "  total is": stage["memory_source"],
        "model FLOPs a step": f"{stage['flops_per_step']:.2e}",
        **{f"sent on {link} links": humanize.naturalsize(sent) for link, sent in stage["bytes_sent_by_link"].items()},
        "estimated step": f"{seconds:.3g} s",
        "estimated stage": duration(seconds * stage["steps"]),
        "estimated MFU": f"{stage['estimated_mfu']:.1%}",
        "with a pipeline axis": gain,
    }
