"""The `runner` command: Hydra's own flags, with our exit codes."""

import argparse
import logging
import os
import shutil
import sys
from collections.abc import Sequence

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobStatus, configure_log, run_job
from hydra.types import HydraContext, RunMode
from hydra.utils import get_method
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from runner.config.settings import check, resolved
from runner.console import ConsoleHandler
from runner.errors import UserError
from runner.hydra_app.compose import PRIMARY, make_hydra
from runner.pipeline.tasks import execute
from runner.runs.digests import one_snapshot
from runner.runs.directory import RunDirectory, directory_for
from runner.runs.result import Invocation
from runner.sweeps.jobs import Task
from runner.system import signals

_MULTIRUN = "hydra.mode=MULTIRUN"


def main(argv: Sequence[str] | None = None) -> None:
    """Exits 2 if the user's config or files are wrong, 130 or 143 on a signal, else 0 or 1."""
    try:
        with signals.handled(signals.stop):
            _dispatch(argv)
    except signals.Stopped:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        raise
    except (UserError, OmegaConfBaseException) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except (ArithmeticError, OSError) as error:
        # These name their cause; the traceback is in the run's log.
        print(f"Failed: {error}", file=sys.stderr)
        sys.exit(1)
    finally:
        GlobalHydra.instance().clear()


def _dispatch(argv: Sequence[str] | None) -> None:
    parser = get_args_parser()
    parser.prog = PRIMARY
    args = parser.parse_intermixed_args(argv)
    # Passed over, these would start a training that nobody asked for.
    if (args.resolve or args.package) and not (args.cfg or args.help):
        raise UserError("--resolve and --package only show a config. Add --cfg job.")
    if args.experimental_rerun:
        raise UserError("--experimental-rerun is not supported. Use run=DIRECTORY.")
    hydra = make_hydra([folder for folder in (args.config_dir, args.config_path) if folder])
    GlobalHydra.instance().initialize(hydra)
    get_method("hydra_plugins.shrink_runner.install")()
    name = args.config_name or PRIMARY
    if args.help:
        hydra.app_help(name, parser, args)
    elif args.hydra_help:
        hydra.hydra_help(name, parser, args)
    elif args.cfg:
        hydra.show_cfg(name, args.overrides, args.cfg, args.package, args.resolve)
    elif args.shell_completion:
        hydra.shell_completion(name, args.overrides)
    elif args.info:
        hydra.show_info(args.info, name, args.overrides)
    elif (args.multirun or _MULTIRUN in args.overrides) and "task=report" not in args.overrides:
        _sweep(hydra, name, args)
    else:
        _single(hydra, name, args)


def _task(args: argparse.Namespace) -> Task:
    flags = {
        "--config-dir": args.config_dir,
        "--config-path": args.config_path,
        "--config-name": args.config_name,
    }
    return Task([word for flag, value in flags.items() if value for word in (flag, value)])


def _single(hydra: Hydra, name: str, args: argparse.Namespace) -> None:
    # Hydra makes the run directory before it calls the task, so the config is checked first.
    config = hydra.config_loader.load_configuration(name, args.overrides, RunMode.RUN)
    if config.hydra.mode == RunMode.MULTIRUN and config.get("task") != "report":
        _sweep(hydra, name, args)
        return
    settings = check(resolved(config))
    if settings.task in ("plan", "report"):
        logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[ConsoleHandler()])
        execute(config, Invocation())
        return
    with one_snapshot():
        _in_directory(hydra, name, config, _task(args))


def _in_directory(hydra: Hydra, name: str, config: DictConfig, task: Task) -> None:
    run = RunDirectory(directory_for(check(resolved(config))))
    if run.is_read_only():
        # Hydra would write its log and its own copy of the config there.
        logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[ConsoleHandler()])
        execute(config, Invocation())
        return
    fresh = not run.path.exists()
    with run.locked():
        error = _run(hydra, name, config, task)
        if isinstance(error, UserError) and fresh and run.state() is None:
            shutil.rmtree(run.path, ignore_errors=True)
    if error:
        raise error


def _run(hydra: Hydra, name: str, config: DictConfig, task: Task) -> Exception | None:
    """As `Hydra.run`, which composes the config again and prints a line before any error."""
    config.hydra.mode = RunMode.RUN
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    callbacks = Callbacks(config)
    callbacks.on_run_start(config=config, config_name=name)
    context = HydraContext(hydra.config_loader, callbacks)
    ended = run_job(task, config, "hydra.run.dir", None, context)
    callbacks.on_run_end(config=config, config_name=name, job_return=ended)
    return ended._return_value if ended.status == JobStatus.FAILED else None


def _sweep(hydra: Hydra, name: str, args: argparse.Namespace) -> None:
    if not hasattr(os, "fork"):
        raise UserError("Sweeps fork a process for each job, which this system can't. Use WSL.")
    code = hydra.multirun(name, _task(args), [*args.overrides, _MULTIRUN])
    if isinstance(code, int) and code:
        sys.exit(code)
