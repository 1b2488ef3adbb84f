"""The weights to be evaluated, the settings that come with them, and how a request changes those."""

from dataclasses import dataclass, replace

from k3jax.config import PRESETS, Budget, Compute, Config, Evidence, ModelConfig, Stage, Start, Task
from k3jax.config.evidence import Code
from k3jax.config.loading import read_config_file, resolve
from k3jax.config.timeline import Timeline
from k3jax.data.sources import user_cache
from k3jax.errors import UserError, suggest
from k3jax.evaluate.request import Request
from k3jax.evidence.setter import BUILT_IN, WITH_PICTURES
from k3jax.preflight import check_paths
from k3jax.weight_sources import WeightSource

WITHOUT_A_RUN = Config(stages=(Stage(name="8k", seq_len=8192, share=1),))
UNASKED = Evidence(facts=1)  # a stage needs a task, and this one fits any length


@dataclass(frozen=True)
class Subject:
    source: WeightSource
    request: Request
    config: Config  # the run's, with the request's data
    stage: Stage  # whose tasks are asked
    lengths: tuple[int, ...]

    @classmethod
    def of(cls, source: WeightSource, request: Request) -> "Subject":
        file = read_config_file(request.config) if request.config is not None else None
        if source.run:
            config, timeline = source.run.config, Timeline(source.run.config)
            stage, lengths = timeline.phase_at(source.steps[0]).stage, timeline.lengths_until(source.steps[0])
        else:
            config = resolve(file or WITHOUT_A_RUN, replace(PRESETS["nano"], model=source.model), {})
            config = replace(config, model=source.model, start=Start(weights=source.folder))
            stage = Timeline(config).phase_at(Timeline(config).goal).stage
            lengths = {stage.seq_len}
        stages = {stage.name: stage for stage in config.stages}
        if request.stage not in (None, *stages):
            raise UserError(f"--stage names no stage (got {request.stage!r}); {suggest(str(request.stage), stages)}")
        stage = stages.get(request.stage or "", stage)
        evidence = (
            _choose_tasks(stage.evidence, request, file, source.model) if "evidence" in request.parts else UNASKED
        )
        config = _with_data(replace(config, workdir=source.folder), request)
        return cls(
            source, request, config, replace(stage, evidence=evidence), tuple(sorted({*(request.lengths or lengths)}))
        )

    def check_data(self) -> None:
        try:
            check_paths(self.config)
        except UserError as error:
            if self.request.data or not self.source.run:
                raise
            where = "start from the folder that training ran in, or give --data"
            raise UserError(f"the data of {self.source.folder} is not here ({error}); {where}") from None

    def difference_from_run(self, fingerprint: str) -> str | None:
        """Why the results, on data with this fingerprint, could not stand beside the run's own."""
        run, request = self.source.run, self.request
        if not run or fingerprint != run.corpus_fingerprint or request.all_text:
            return "this is not its own held-out text"
        own = Timeline(run.config).phase_at(self.source.steps[0]).stage.name
        if request.facts or request.symbols or self.stage.name != own:
            return f"the tasks do not have the settings of its stage {own}"
        return None

    def as_stages(self) -> Config:
        """A run with a stage for each length, so that data, tasks and meshes are checked as for training."""
        request, data, evidence = self.request, self.config.data, replace(self.stage.evidence, share=0)
        stages = (Stage(name=str(n), seq_len=n, share=1, evidence=evidence) for n in self.lengths)
        return replace(
            self.config,
            stages=tuple(stages),
            until=None,
            preset=None,
            budget=Budget(tokens=1, batch_tokens=1),
            data=replace(data, sources=tuple(replace(s, weight=None, stage_weights={}) for s in data.sources)),
            mesh=request.mesh,
            compute=Compute(dtype=request.dtype, micro_batch_tokens=request.micro_batch_tokens),
        )


def _with_data(config: Config, request: Request) -> Config:
    data = config.data
    if request.data:  # what is prepared from them has no place in the run
        data = replace(data, paths=request.data, sources=(), format=None, cache=data.cache or user_cache())
    given = {name: value for name in ("text_field", "tokenizer") if (value := getattr(request, name)) is not None}
    return replace(config, data=replace(data, **given))


def _choose_tasks(evidence: Evidence, request: Request, file: Config | None, model: ModelConfig) -> Evidence:
    """The stage's own, or built-in ones at their default difficulty."""
    known = {name: Task(name=name) for name in BUILT_IN} | {task.name: task for task in evidence.tasks}
    names = request.tasks or [task.name for task in evidence.tasks if task.weight]
    for name in names:
        if name not in known:
            raise UserError(f"--tasks names no task (got {name!r}); {suggest(name, known)}")
        if request.tasks and not model.vision and (known[name].kind or name) in WITH_PICTURES:
            raise UserError(f"the task {name} has pictures, and this model has no vision tower")
    # A run stores only a function's name and hash, which is what a Code equals.
    kinds = (task.kind for stage in (file.stages if file else ()) for task in stage.evidence.tasks)
    codes: dict[object, Code] = {kind: kind for kind in kinds if isinstance(kind, Code)}
    tasks = (
        replace(task, weight=1, kind=codes.get(task.kind, task.kind), facts=request.facts or task.facts)
        for task in map(known.__getitem__, dict.fromkeys(names))
    )
    pictures = evidence.pictures or bool(request.tasks)
    return replace(evidence, tasks=tuple(tasks), symbols=request.symbols or evidence.symbols, pictures=pictures)
