"""Run the trials of `hydra/sweeper=optuna`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal

import attrs
import optuna
from filelock import FileLock, Timeout
from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf
from optuna.trial import TrialState
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError

from runner.config.settings import Node, check, resolved
from runner.config.targets import instantiate
from runner.errors import UserError, refuse
from runner.hydra_app.released_search import as_released
from runner.parsing.schema import Count, Positive, structure
from runner.runs import fingerprint as fp
from runner.sweeps.sweep import Sweep

from ._outcomes import Objective, show_best_trials, tell_outcome
from ._space import Space, distribution, trial_overrides

log = logging.getLogger(__name__)
Direction = Literal["maximize", "minimize"]
# Only a result says which way its score is better. `tell_outcome` negates one that is to fall.
_DIRECTIONS: dict[Objective, Direction] = {
    "val_score": "maximize",
    "bytes": "minimize",
    "latency_ms": "minimize",
}
_SAMPLED_JOBS = 10


@attrs.frozen(kw_only=True)
class StudyOptions:
    """The keys under `hydra.sweeper`."""

    objectives: tuple[Objective, ...]
    direction: tuple[Direction, ...] | None
    n_trials: Count
    n_jobs: Positive
    sampler: Node
    study_name: str | None
    storage: str | None

    @property
    def directions(self) -> tuple[Direction, ...]:
        return tuple(_DIRECTIONS[objective] for objective in self.objectives)


def run_study(sweep: Sweep, overrides: list[Override]) -> int:
    """Run the trials that the study still lacks, show the best ones, and return the exit code."""
    options = _read_options(sweep)
    fixed = []
    space = {}
    for override in overrides:
        if override.is_sweep_override():
            space[override.get_key_element()] = distribution(override)
        else:
            fixed.append(str(override.input_line))
    if not space:
        raise UserError(
            "hydra/sweeper=optuna: there is nothing to search. Give a key a choice(), a range() "
            "or an interval(), on the command line or in hydra.sweeper.params."
        )
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    _check_some_job_is_valid(sweep, fixed, space)

    root = Path(sweep.config.hydra.sweep.dir)
    name = options.study_name or _study_name(sweep, fixed, space, options)
    with _lock_study(root, name):
        if sweep.config.get("fresh"):
            _archive_study(root, name, options)
        study = _open_study(root, name, options, space)
        _run_trials(sweep, study, options, fixed, space)
        exit_code = sweep.finish()
        show_best_trials(study, root)
    return exit_code


def _run_trials(
    sweep: Sweep, study: optuna.Study, options: StudyOptions, fixed: list[str], space: Space
) -> None:
    # Those that were under way when the last command ended go on from their checkpoints.
    # Optuna has no public way to get a running trial back.
    running = study.get_trials(states=[TrialState.RUNNING])
    interrupted = [optuna.Trial(study, trial._trial_id) for trial in running]
    missing = options.n_trials - len(study.get_trials(states=[TrialState.COMPLETE]))
    log.info("Study %s: %d trials to go", study.study_name, max(missing, 0))

    while missing > 0:
        batch = []
        for _ in range(min(options.n_jobs, missing)):
            if interrupted:
                batch.append(interrupted.pop(0))
            else:
                batch.append(_ask(study, options, space))
        jobs = sweep.prepare([fixed + trial_overrides(trial, space) for trial in batch])
        sweep.run(jobs)
        for trial, job in zip(batch, jobs, strict=True):
            tell_outcome(study, trial, job, options.objectives)
        missing -= len(batch)


def _read_options(sweep: Sweep) -> StudyOptions:
    node: Any = OmegaConf.to_container(sweep.config.hydra.sweeper, resolve=True)
    del node["_target_"], node["_recursive_"], node["params"]
    for key in ("objectives", "direction"):
        if isinstance(node[key], str):
            node[key] = [node[key]]
    options = structure(node, StudyOptions, "hydra.sweeper")
    if not 0 < len(options.objectives) == len(set(options.objectives)):
        raise UserError("hydra.sweeper.objectives: name at least one, and each only once.")
    if options.direction not in (None, options.directions):
        raise UserError(
            f"hydra.sweeper.direction: {list(options.direction or ())} does not fit the objectives "
            f"{list(options.objectives)}. Each knows its direction: leave this key out."
        )
    if sweep.config.get("task") != "train":
        raise UserError("task: a search needs the results of task=train.")
    # A wrong sampler is refused here, before there is a study.
    instantiate(options.sampler, "hydra.sweeper.sampler")
    return options


def _check_some_job_is_valid(sweep: Sweep, fixed: list[str], space: Space) -> None:
    """Refuse what would fail every trial, such as a misspelt key, before there is a study."""
    scratch = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    errors = []
    for _ in range(_SAMPLED_JOBS):
        [job] = sweep.prepare([fixed + trial_overrides(scratch.ask(space), space)])
        if job.error is None:
            return
        errors.append(str(job.error))
    if len(set(errors)) == 1:
        refuse(errors)


def _study_name(sweep: Sweep, fixed: list[str], space: Space, options: StudyOptions) -> str:
    """Name the study by its content: other data under the same command is another study."""
    try:
        config = sweep.context.config_loader.load_sweep_config(sweep.config, fixed)
        values = resolved(config)
        identities = [fp.identity(check(one)) for one in (values, *as_released(values))]
    except UserError:
        # A value that the config needs is among those searched.
        identities = [{"overrides": sorted(fixed)}]
    names = [
        "study-" + fp.fingerprint({"of": shared, "in": space, "by": options.objectives})
        for shared in identities
    ]
    if len(names) == 1:
        return names[0]
    stored = _stored_studies(_storage(Path(sweep.config.hydra.sweep.dir), options))
    return next((name for name in names if name in stored), names[0])


def _stored_studies(storage: str) -> list[str]:
    # `_open_study` explains a storage that can't be opened.
    with suppress(SQLAlchemyError, ImportError):
        return optuna.get_all_study_names(storage)
    return []


@contextmanager
def _lock_study(root: Path, name: str) -> Iterator[None]:
    path = root / ".studies" / fp.fingerprint({"name": name})
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(path).acquire(timeout=1)
    except Timeout:
        raise UserError(f"The study {name} is under way in another process.") from None
    with held:
        yield


def _storage(root: Path, options: StudyOptions) -> str:
    default = URL.create("sqlite", database=str(root.absolute() / "optuna.db"))
    return options.storage or default.render_as_string()


def _archive_study(root: Path, name: str, options: StudyOptions) -> None:
    """Keep an earlier study's trials under another name, so that the study begins again."""
    storage = _storage(root, options)
    names = _stored_studies(storage)
    if name not in names:
        return
    archives = (f"{name}-archive-{number}" for number in count(1))
    archive = next(archive for archive in archives if archive not in names)
    optuna.copy_study(
        from_study_name=name, from_storage=storage, to_storage=storage, to_study_name=archive
    )
    optuna.delete_study(study_name=name, storage=storage)
    log.info("Moved the earlier trials to the study %s", archive)


def _open_study(root: Path, name: str, options: StudyOptions, space: Space) -> optuna.Study:
    """Load or create the study. Refuse one of that name which searches something else."""
    try:
        study = optuna.create_study(
            storage=_storage(root, options),
            study_name=name,
            directions=options.directions,
            load_if_exists=True,
        )
    except (SQLAlchemyError, ImportError) as error:
        raise UserError(
            f"hydra.sweeper.storage: {options.storage or root.absolute() / 'optuna.db'} can't be "
            f"opened: {str(error).splitlines()[0]}. Correct it, or move the file away."
        ) from error
    search = {"objectives": list(options.objectives), "space": fp.fingerprint(space)}
    if study.user_attrs.get("search", search) != search:
        raise UserError(
            f'hydra.sweeper.study_name: "{name}" has other objectives or searches other values. '
            "Choose another name."
        )
    study.set_user_attr("search", search)
    return study


def _ask(study: optuna.Study, options: StudyOptions, space: Space) -> optuna.Trial:
    """Draw a trial from a seed of its own. With one seed, a resumed study would start over."""
    sampler = dict(options.sampler)
    if sampler.get("seed") is not None:
        trial = {"seed": sampler["seed"], "number": len(study.get_trials(deepcopy=False))}
        sampler["seed"] = int(fp.fingerprint(trial)[:8], 16)
    study.sampler = instantiate(sampler, "hydra.sweeper.sampler")
    return study.ask(space)
