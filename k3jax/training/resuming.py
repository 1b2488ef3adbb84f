"""Where a command takes up a stored run, and what it may change. All of it is pure."""

import re
from dataclasses import dataclass
from typing import Any

from k3jax.config import Config
from k3jax.config.loading import flatten
from k3jax.config.timeline import Timeline
from k3jax.errors import UserError
from k3jax.training.workdir import Contents, Run

# The other settings decide what the weights, the data position or the schedule mean.
MAY_CHANGE = re.compile(
    r"until|preset|workdir|start\.weights|(mesh|compute|checkpoint|evaluation|logging|limits)\..*"
    r"|stages\.[\w-]+\.((mesh|patches)\..*|remat|micro_batch_tokens)"
    r"|data\.(\w+|sources\.[\w-]+\.(paths|text_field))"  # the fingerprint tells whether the text is the same
)
# The remedies for a loss spike. A flag left out by mistake must not change them.
MAY_CHANGE_GOING_BACK = re.compile(r"optimizer\.(peak_lr|max_grad_norm|max_logit)")

Changes = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class Request:
    """What a command asks for besides its settings."""

    stop_after_steps: int | None = None
    go_back_to: int | None = None
    skip_steps: tuple[range, ...] = ()
    profile_steps: range = range(0)


@dataclass(frozen=True)
class Resumption:
    contents: Contents
    steps: tuple[int, ...]  # of the checkpoints to try, in order; none for a run that has yet to save
    goes_back: bool
    changes: Changes
    skipped: tuple[range, ...]

    def record(self, config: Config, corpus_fingerprint: str, tokenizer: dict[str, str], step: int) -> Run:
        """The run as it is once it continues from `step`."""
        history = self.contents.run.history if self.contents.run else ()
        if self.changes or self.goes_back:
            went_back = {"went_back_from": self.contents.steps[-1]} if self.goes_back else {}
            history = (*history, {"step": step, "changes": self.changes, **went_back})
        return Run(config, corpus_fingerprint, self.skipped, history, tokenizer)


def plan_resumption(contents: Contents, config: Config, request: Request) -> Resumption:
    stored, target = contents.run or Run(config, ""), request.go_back_to
    changes = _check_changes(stored.config, config, going_back=target is not None)
    if contents.newest and not contents.steps:
        raise UserError(
            f"{config.workdir} had saved step {contents.newest}, but has no complete checkpoint now; "
            "bring one back, or choose another --workdir"
        )
    step = max(contents.steps, default=0)
    has_gone_back = any("went_back_from" in entry and entry["step"] == target for entry in stored.history)
    goes_back = target is not None and (
        not has_gone_back  # so not again when the same command is restarted
        or any(map(MAY_CHANGE_GOING_BACK.fullmatch, changes))
        or _trained_on(request.skip_steps, stored, step) is not None
    )
    if goes_back:
        if target not in contents.steps:
            saved = ", ".join(map(str, contents.steps)) or "none"
            raise UserError(f"--go_back_to={target} names no checkpoint of {config.workdir}; it has {saved}")
        if has_gone_back and target not in contents.steps[-stored.config.checkpoint.keep :]:
            raise UserError(
                f"--go_back_to={target} was done long ago, and doing it again would delete all up to step {step}; "
                "name a newer checkpoint, or begin another run from that one with --start.weights"
            )
        step = target
    if (trained := _trained_on(request.skip_steps, stored, step)) is not None:
        raise UserError(f"--skip_steps includes step {trained}, which is already trained; --go_back_to an earlier one")
    if request.skip_steps and (last := max(steps[-1] for steps in request.skip_steps)) > Timeline(config).steps:
        raise UserError(f"--skip_steps includes step {last}, but the run has {Timeline(config).steps}")

    skipped = stored.skipped
    if request.skip_steps or goes_back:  # the past stands, and the future is as this command says
        past = [range(steps.start, min(steps.stop, step + 1)) for steps in stored.skipped]
        skipped = _merge([*past, *request.skip_steps])
    if skipped != stored.skipped and contents.run:
        changes["skipped_steps"] = (spell(stored.skipped), spell(skipped))
    return Resumption(contents, (step,) if goes_back else contents.steps[::-1], goes_back, changes, skipped)


def check_corpus(workdir: str, stored: Run | None, fingerprint: str) -> None:
    if stored and stored.corpus_fingerprint != fingerprint:
        source = " ".join(stored.config.data.all_paths) or "the built-in corpus, which differs between Python versions"
        raise UserError(
            f"{workdir} was trained on other text ({source}), or with other `data` settings; "
            "name the same, or choose another --workdir"
        )


def spell(ranges: tuple[range, ...]) -> str:
    return ", ".join(f"{steps[0]}-{steps[-1]}" for steps in ranges) or "none"


def _check_changes(stored: Config, config: Config, going_back: bool) -> Changes:
    old, new = flatten(stored), flatten(config)
    changes = {
        name: (old.get(name, "absent"), new.get(name, "absent"))
        for name in old | new
        if old.get(name) != new.get(name) and name != "workdir"
    }
    refused = [
        name
        for name in changes
        if not MAY_CHANGE.fullmatch(name) and not (going_back and MAY_CHANGE_GOING_BACK.fullmatch(name))
    ]
    if refused:
        name = min(refused, key=lambda name: not name.startswith("model."))
        what = f"a different model (preset {stored.preset})" if name.startswith("model.") else "a different run"
        way = " change it with --go_back_to=STEP," if MAY_CHANGE_GOING_BACK.fullmatch(name) else ""
        raise UserError(
            f"{config.workdir} holds {what}: {name} is {changes[name][0]} there and {changes[name][1]} here; "
            f"resume with the same settings,{way} or choose another --workdir"
        )
    if [stage.name for stage in stored.stages] != [stage.name for stage in config.stages]:
        raise UserError(f"{config.workdir} holds a run with its stages in another order; choose another --workdir")
    return changes


def _trained_on(ranges: tuple[range, ...], run: Run, done: int) -> int | None:
    """The first step in `ranges` that the run has trained on."""
    past = (step for steps in ranges for step in range(steps.start, min(steps.stop, done + 1)))
    return next((step for step in past if not any(step in steps for steps in run.skipped)), None)


def _merge(ranges: list[range]) -> tuple[range, ...]:
    merged: list[range] = []
    for steps in sorted(filter(None, ranges), key=lambda steps: steps.start):
        if merged and steps.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, steps.stop))
        else:
            merged.append(steps)
    return tuple(merged)
