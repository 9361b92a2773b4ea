"""Tell an Optuna study how each trial ended, and show its best trials."""

from pathlib import Path
from typing import Literal

import optuna
import yaml
from optuna.trial import FrozenTrial, TrialState

from runner.console import print_message
from runner.console.text import shell_command
from runner.errors import UserError
from runner.runs import result_file
from runner.runs.directory import RunDirectory
from runner.runs.result import Result
from runner.sweeps.jobs import Job
from runner.system.atomic import write_text

# Fields of `Result.optimized`. The test score is none: a search by it leaves nothing to test on.
Objective = Literal["val_score", "bytes", "latency_ms"]


def tell_outcome(
    study: optuna.Study, trial: optuna.Trial, job: Job, objectives: tuple[Objective, ...]
) -> None:
    """Complete the trial with its job's figures, or fail it. A job that can't be judged fails."""
    trial.set_user_attr("directory", job.directory.name)
    trial.set_user_attr("command", job.invocation.command)
    result = None
    if not job.error:
        result = result_file.finished(RunDirectory(job.directory).result)
    if result:
        reason = _unsupported_reason(study, result, objectives)
        if reason:
            job.fail(UserError(reason))
    if job.error or result is None:
        study.tell(trial, state=TrialState.FAIL)
        return

    values = {objective: getattr(result.optimized, objective) for objective in objectives}
    study.set_user_attr("metric", result.metric)
    trial.set_user_attr("objectives", dict(values))
    trial.set_user_attr("contended", result.benchmark.contended)
    for file in result.files:
        if file.backend == result.optimized.backend:
            trial.set_user_attr("timed_file", file.file)
            trial.set_user_attr("unsteady", file.unsteady)
    if "val_score" in values and result.mode == "min":
        values["val_score"] = -values["val_score"]
    study.tell(trial, list(values.values()))


def _unsupported_reason(
    study: optuna.Study, result: Result, objectives: tuple[Objective, ...]
) -> str | None:
    if "val_score" in objectives and result.optimized.val_score is None:
        return "val_score: the run has none. Give the data a validation split."
    metric = study.user_attrs.get("metric", result.metric)
    if metric != result.metric:
        return f"The study compares {metric}, not this metric."
    return None


def show_best_trials(study: optuna.Study, root: Path) -> None:
    """Print the best trial or the Pareto front, and write optimization_results.yaml."""
    # Of the trials that drew the same values, the first one is shown.
    by_directory: dict[str, FrozenTrial] = {}
    for trial in study.best_trials:
        by_directory.setdefault(trial.user_attrs["directory"], trial)
    trials = sorted(by_directory.values(), key=lambda trial: trial.values)
    if not trials:
        return

    print_message("\nThe best trials:" if len(trials) > 1 else "\nThe best trial:")
    for trial in trials:
        figures = [_describe(trial, objective) for objective in trial.user_attrs["objectives"]]
        overrides = shell_command(f"{key}={value}" for key, value in trial.params.items())
        print_message(f"  {', '.join(figures)}: {overrides}")

    best = [{"trial": trial.number, "params": trial.params, **trial.user_attrs} for trial in trials]
    path = root / "optimization_results.yaml"
    write_text(path, yaml.safe_dump({"format": 1, "study": study.study_name, "best": best}))
    print_message(f"File: {path}")


def _describe(trial: FrozenTrial, objective: Objective) -> str:
    """Write an objective's value, with the file that it describes: they may be different ones."""
    recorded = trial.user_attrs
    text = f"{objective} {recorded['objectives'][objective]:.6g}"
    if objective == "bytes":
        return f"{text} (model.safetensors)"
    if objective != "latency_ms":
        return text
    # The first release did not record which file it was.
    remarks = [recorded.get("timed_file", "its fastest file")]
    if recorded["contended"]:
        remarks.append("timed while other jobs ran")
    if recorded.get("unsteady"):
        remarks.append("unsteady")
    return f"{text} ({', '.join(remarks)})"
