"""A run's token budget, converted once into the steps of each stage."""

from dataclasses import dataclass

from k3jax.config.schema import Config, Stage


@dataclass(frozen=True)
class Phase:
    """A stage's place in the run. Steps count from 1: it runs `steps_before + 1` to `last_step`."""

    stage: Stage
    rows: int  # in a step
    steps: int
    steps_before: int
    tokens_before: int

    @property
    def batch_tokens(self) -> int:
        return self.rows * self.stage.seq_len

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_tokens

    @property
    def last_step(self) -> int:
        return self.steps_before + self.steps

    def ends_with(self, steps: range) -> bool:
        return steps.stop == self.last_step + 1

    def tokens_after(self, step: int) -> int:
        """The tokens of the whole run up to and including `step`."""
        return self.tokens_before + (step - self.steps_before) * self.batch_tokens


class Timeline:
    def __init__(self, config: Config) -> None:
        self.phases: list[Phase] = []
        self.steps = self.tokens = 0
        shares = sum(stage.share for stage in config.stages)
        for stage in config.stages:
            rows = -(-(stage.batch_tokens or config.budget.batch_tokens) // stage.seq_len)
            steps = max(1, round(config.budget.tokens * (stage.share / shares) / (rows * stage.seq_len)))
            phase = Phase(stage, rows, steps, self.steps, self.tokens)
            self.phases.append(phase)
            self.steps, self.tokens = phase.last_step, phase.tokens_after(phase.last_step)
        self.goal = next((phase.last_step for phase in self.phases if phase.stage.name == config.until), self.steps)
        self.start = next((phase.steps_before for phase in self.phases if phase.stage.name == config.start.stage), 0)

    def phase_at(self, done: int) -> Phase:
        """The one that made the state after step `done`, or else the run's first."""
        return next(phase for phase in self.phases if phase.last_step >= max(done, self.start + 1))

    def lengths_until(self, done: int) -> set[int]:
        """Of the rows that made the state after step `done`."""
        return {phase.stage.seq_len for phase in self.between(self.start, done)}

    def between(self, done: int, last_step: int) -> dict[Phase, range]:
        """The steps after `done`, up to and including `last_step`, of each phase that has any."""
        spans = {p: range(max(done, p.steps_before) + 1, min(last_step, p.last_step) + 1) for p in self.phases}
        return {phase: steps for phase, steps in spans.items() if steps}
