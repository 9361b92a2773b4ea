"""The search of `hydra/sweeper=optuna`."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import attrs
import optuna
import yaml
from filelock import FileLock, Timeout
from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf
from optuna.distributions import BaseDistribution
from optuna.trial import TrialState
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError

from runner.config.settings import Node, check, resolved
from runner.config.targets import instantiate
from runner.errors import UserError, refuse
from runner.parsing.schema import Count, Positive, structure
from runner.runs import fingerprint as fp
from runner.runs import results
from runner.sweeps.jobs import Job
from runner.sweeps.sweep import Sweep
from runner.system.atomic import write_text

from ._space import distribution

log = logging.getLogger(__name__)
Space = dict[str, BaseDistribution]


@attrs.frozen(kw_only=True)
class Options:
    """The test score is no objective: a search by it would leave nothing to test on."""

    objectives: tuple[Literal["val_score", "bytes", "latency_ms"], ...]
    direction: tuple[Literal["maximize", "minimize"], ...] | None
    n_trials: Count
    n_jobs: Positive
    sampler: Node
    study_name: str | None
    storage: str | None

    @property
    def directions(self) -> tuple[Literal["maximize", "minimize"], ...]:
        # Only a result says which way its score is better; `_tell` negates one that is to fall.
        return tuple("maximize" if o == "val_score" else "minimize" for o in self.objectives)


def search(sweep: Sweep, overrides: list[Override]) -> int:
    options = _options(sweep)
    fixed = [str(o.input_line) for o in overrides if not o.is_sweep_override()]
    space = {o.get_key_element(): distribution(o) for o in overrides if o.is_sweep_override()}
    if not space:
        raise UserError(
            "hydra/sweeper=optuna: there is nothing to search. Give a key a choice(), a range() "
            "or an interval(), on the command line or in hydra.sweeper.params."
        )
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    _check_some_job_is_valid(sweep, fixed, space)
    root = Path(sweep.config.hydra.sweep.dir)
    name = options.study_name or _name(sweep, fixed, space, options)
    with _alone(root, name):
        study = _open(root, name, options, space)
        # Those that were under way when the last command ended go on from their checkpoints.
        interrupted = study.get_trials(states=[TrialState.RUNNING])
        pending = [optuna.Trial(study, trial._trial_id) for trial in interrupted]
        missing = options.n_trials - len(study.get_trials(states=[TrialState.COMPLETE]))
        log.info("Study %s: %d trials to go", name, max(missing, 0))
        while missing > 0:
            count = min(options.n_jobs, missing)
            batch, pending = pending[:count], pending[count:]
            batch += [_ask(study, options, space) for _ in range(count - len(batch))]
            jobs = sweep.prepare([[*fixed, *_chosen(trial, space)] for trial in batch])
            sweep.run(jobs)
            for trial, job in zip(batch, jobs, strict=True):
                _tell(study, trial, job, options)
            missing -= count
        code = sweep.finish()
        _show_best(study, options, root)
    return code


def _options(sweep: Sweep) -> Options:
    node: Any = OmegaConf.to_container(sweep.config.hydra.sweeper, resolve=True)
    del node["_target_"], node["_recursive_"], node["params"]
    for key in ("objectives", "direction"):
        node[key] = [node[key]] if isinstance(node[key], str) else node[key]
    options = structure(node, Options, "hydra.sweeper")
    if not 0 < len(options.objectives) == len(set(options.objectives)):
        raise UserError("hydra.sweeper.objectives: name at least one, and each only once.")
    if options.direction not in (None, options.directions):
        raise UserError(
            f"hydra.sweeper.direction: {list(options.direction or ())} does not fit the objectives "
            f"{list(options.objectives)}. Each knows its direction: leave this key out."
        )
    if sweep.config.get("task") != "train":
        raise UserError("task: a search needs the results of task=train.")
    instantiate(options.sampler, "hydra.sweeper.sampler")
    return options


def _check_some_job_is_valid(sweep: Sweep, fixed: list[str], space: Space) -> None:
    """A misspelt key fails every trial, so it is refused before there is a study."""
    scratch = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    errors = []
    for _ in range(10):
        [job] = sweep.prepare([[*fixed, *_chosen(scratch.ask(space), space)]])
        if job.error is None:
            return
        errors.append(str(job.error))
    if len(set(errors)) == 1:
        refuse(errors)


def _name(sweep: Sweep, fixed: list[str], space: Space, options: Options) -> str:
    """Other data or another model is another study, also under the same command."""
    try:
        shared = fp.identity(
            check(resolved(sweep.context.config_loader.load_sweep_config(sweep.config, fixed)))
        )
    except UserError:
        # A value that the config needs is among those searched.
        shared = {"overrides": sorted(fixed)}
    return "study-" + fp.fingerprint({"of": shared, "in": space, "by": options.objectives})


@contextmanager
def _alone(root: Path, name: str) -> Iterator[None]:
    (root / ".studies").mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(root / ".studies" / fp.fingerprint({"name": name})).acquire(timeout=1)
    except Timeout:
        raise UserError(f"The study {name} is under way in another process.") from None
    with held:
        yield


def _open(root: Path, name: str, options: Options, space: Space) -> optuna.Study:
    own = URL.create("sqlite", database=str(root.absolute() / "optuna.db"))
    try:
        study = optuna.create_study(
            storage=options.storage or own.render_as_string(),
            study_name=name,
            directions=options.directions,
            load_if_exists=True,
        )
    except (SQLAlchemyError, ImportError) as error:
        raise UserError(
            f"hydra.sweeper.storage: {options.storage or own.database} can't be opened: "
            f"{str(error).splitlines()[0]}. Correct it, or move the file away."
        ) from error
    search = {"objectives": list(options.objectives), "space": fp.fingerprint(space)}
    if study.user_attrs.get("search", search) != search:
        raise UserError(
            f'hydra.sweeper.study_name: "{name}" has other objectives or searches other values. '
            "Choose another name."
        )
    study.set_user_attr("search", search)
    return study


def _ask(study: optuna.Study, options: Options, space: Space) -> optuna.Trial:
    """Each trial has a seed of its own. With one seed, a resumed study would repeat its start."""
    sampler = dict(options.sampler)
    if sampler.get("seed") is not None:
        trial = {"seed": sampler["seed"], "number": len(study.get_trials(deepcopy=False))}
        sampler["seed"] = int(fp.fingerprint(trial)[:8], 16)
    study.sampler = instantiate(sampler, "hydra.sweeper.sampler")
    return study.ask(space)


def _chosen(trial: optuna.Trial, space: Space) -> list[str]:
    # A kill can leave a trial with only some of its values; this gives it the rest.
    return [f"{key}={trial._suggest(key, values)}" for key, values in space.items()]


def _tell(study: optuna.Study, trial: optuna.Trial, job: Job, options: Options) -> None:
    trial.set_user_attr("directory", job.directory.name)
    trial.set_user_attr("command", job.command)
    result = None if job.error else results.finished(job.directory / "result.json")
    found = {o: result["optimized"].get(o) for o in options.objectives} if result else {}
    if result and None in found.values():
        job.status = "failed"
        job.error = UserError("val_score: the run has none. Give the data a validation split.")
    elif result and study.user_attrs.get("metric", result["metric"]) != result["metric"]:
        job.status = "failed"
        job.error = UserError(f"The study compares {study.user_attrs['metric']}, not this metric.")
    if job.error or not result:
        study.tell(trial, state=TrialState.FAIL)
        return
    study.set_user_attr("metric", result["metric"])
    trial.set_user_attr("objectives", found)
    trial.set_user_attr("contended", bool(result["benchmark"].get("contended")))
    signs = {"val_score": -1 if result["mode"] == "min" else 1}
    study.tell(trial, [signs.get(name, 1) * value for name, value in found.items()])


def _show_best(study: optuna.Study, options: Options, root: Path) -> None:
    best = {trial.user_attrs["directory"]: trial for trial in reversed(study.best_trials)}
    if not best:
        return
    trials = sorted(best.values(), key=lambda trial: trial.values)
    print("\nThe best trials:" if trials[1:] else "\nThe best trial:")
    for trial in trials:
        scores = ", ".join(f"{k} {v:.6g}" for k, v in trial.user_attrs["objectives"].items())
        noisy = trial.user_attrs["contended"] and "latency_ms" in options.objectives
        chosen = shlex.join(f"{key}={value}" for key, value in trial.params.items())
        print(f"  {scores}{' (timed while other jobs ran)' if noisy else ''}: {chosen}")
    listed = [{"trial": t.number, "params": t.params, **t.user_attrs} for t in trials]
    path = root / "optimization_results.yaml"
    write_text(path, yaml.safe_dump({"format": 1, "study": study.study_name, "best": listed}))
    print(f"File: {path}")
