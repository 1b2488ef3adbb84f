"""What is measured at the end of a stage, at its own length, and the row of metrics that sums it up."""

from k3jax.config.timeline import Phase
from k3jax.evaluation.layers import describe_layers
from k3jax.evaluation.results import Evaluation, TaskAccuracy
from k3jax.evaluation.scorer import Scorer
from k3jax.evaluation.tasks import task_accuracy
from k3jax.evaluation.text import loss_by_source
from k3jax.training.job import Job


def evaluate_stage(job: Job, phase: Phase, scorer: Scorer) -> Evaluation:
    config, pipeline, course = job.config, job.pipeline, job.pipeline.courses[phase.stage]
    text, activity = loss_by_source(scorer, pipeline.scored)
    questions = config.evaluation.questions
    return Evaluation(
        step=phase.last_step,
        stage=phase.stage.name,
        trained_length=max(job.timeline.lengths_until(phase.last_step)),
        text=text,
        evidence=[task_accuracy(scorer, pipeline.held_out, course, task, questions) for task in course.tasks],
        probes=describe_layers(activity, config.model, phase.stage.seq_len),
    )


def as_metrics(evaluation: Evaluation) -> dict[str, float]:
    text = evaluation.text[0]
    metrics = {"val_loss": text.loss.value} | _pooled(evaluation.evidence)
    if text.bits_per_byte:
        metrics["val_bits_per_byte"] = text.bits_per_byte.value
    for task in evaluation.evidence:
        metrics |= {f"{name}/{task.task}": value for name, value in _pooled([task]).items()}
        if task.blanked:
            metrics[f"evidence_blanked/{task.task}"] = task.blanked.value
    return metrics


def _pooled(tasks: list[TaskAccuracy]) -> dict[str, float]:
    questions = sum(task.questions for task in tasks)
    return {
        "evidence_accuracy": sum(round(task.accuracy.value * task.questions) for task in tasks) / questions,
        "evidence_chance": sum(task.chance * task.questions for task in tasks) / questions,
        "evidence_questions": questions,
    }
