"""The `runner` command: Hydra's own flags, with our exit codes."""

import argparse
import logging
import os
import shutil
import sys
from collections.abc import Sequence
from functools import partial

from hydra import __version__ as hydra_version
from hydra._internal import utils as hydra_internals
from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobStatus, configure_log, run_job
from hydra.types import HydraContext, RunMode
from hydra.utils import get_method
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from runner.config.settings import Settings, check, resolved
from runner.console import ConsoleHandler, print_error
from runner.errors import UserError
from runner.hydra_app import review
from runner.hydra_app.compose import PRIMARY, make_hydra
from runner.pipeline.tasks import execute
from runner.runs.digests import one_snapshot
from runner.runs.directory import RunDirectory
from runner.runs.locating import directory_for
from runner.runs.result import Invocation
from runner.sweeps.jobs import Task
from runner.system import signals

log = logging.getLogger(__name__)

_MULTIRUN = "hydra.mode=MULTIRUN"
_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_COMPLETION_HELP = (
    'Turn on tab completion with eval "$(runner -sc install=bash)"; also zsh and fish'
)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command. Exit 2 for a wrong config or file, 130 or 143 on a signal, else 0 or 1."""
    try:
        with signals.handled(signals.stop):
            _dispatch(_parse(argv))
    except signals.Stopped:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        raise
    except (UserError, OmegaConfBaseException) as error:
        print_error(f"Error: {error}")
        sys.exit(2)
    except (ArithmeticError, OSError) as error:
        # These name their cause; the traceback is in the run's log.
        print_error(f"Failed: {error}")
        sys.exit(1)
    finally:
        GlobalHydra.instance().clear()


def _parser() -> argparse.ArgumentParser:
    """Declare the flags of any Hydra app. Hydra's own parser can't be built on Python 3.14."""
    parser = argparse.ArgumentParser(prog=PRIMARY, add_help=False)
    add = parser.add_argument
    switch = partial(add, action="store_true")
    add("overrides", nargs="*", help="group=option chooses a file, and key=value sets a key")
    switch("--help", "-h", help="Show examples, the tasks and the config groups")
    switch("--hydra-help", help="Show these flags, and Hydra's own groups")
    add("--version", action="version", version=f"Hydra {hydra_version}", help="Show the version")
    add("--cfg", "-c", choices=["job", "hydra", "all"], help="Show the config: job, hydra or all")
    switch("--resolve", help="With --cfg, resolve the interpolations")
    add("--package", "-p", help="With --cfg, show only this key")
    switch("--run", "-r", help="Run one job, which is the default")
    switch("--multirun", "-m", help="Run a sweep")
    switch("--shell-completion", "-sc", help=_COMPLETION_HELP)
    add("--config-dir", "-cd", help="Read configs from this folder first")
    add("--config-path", "-cp", help="The same as --config-dir")
    add("--config-name", "-cn", help="Start from this primary config")
    add("--experimental-rerun", help="Not supported: use run=DIRECTORY")
    add("--info", "-i", nargs="?", const="all", choices=_INFO, help=f"Show {', '.join(_INFO)}")
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    args = _parser().parse_intermixed_args(argv)
    # If these flags were passed over, a training would start that nobody asked for.
    if (args.resolve or args.package) and not (args.cfg or args.help):
        raise UserError("--resolve and --package only show a config. Add --cfg job.")
    if args.experimental_rerun:
        raise UserError("--experimental-rerun is not supported. Use run=DIRECTORY.")
    return args


def _dispatch(args: argparse.Namespace) -> None:
    config_dirs = [folder for folder in (args.config_dir, args.config_path) if folder]
    hydra = make_hydra(config_dirs)
    GlobalHydra.instance().initialize(hydra)
    install_sweepers_and_launchers = get_method("hydra_plugins.shrink_runner.install")
    install_sweepers_and_launchers()

    name = args.config_name or PRIMARY
    asks_for_sweep = args.multirun or _MULTIRUN in args.overrides
    if args.help:
        hydra.app_help(name, _parser(), args)
    elif args.hydra_help:
        hydra.hydra_help(name, _parser(), args)
    elif args.cfg:
        hydra.show_cfg(name, args.overrides, args.cfg, args.package, args.resolve)
    elif args.shell_completion:
        # Hydra parses the line to complete, and would build its own parser for that.
        hydra_internals.get_args_parser = _parser
        hydra.shell_completion(name, args.overrides)
    elif args.info:
        hydra.show_info(args.info, name, args.overrides)
    elif asks_for_sweep and "task=report" not in args.overrides:
        _sweep(hydra, name, args)
    else:
        _single(hydra, name, args)


def _task(args: argparse.Namespace) -> Task:
    """Make Hydra's task function, which needs the flags that choose the config."""
    flags = {
        "--config-dir": args.config_dir,
        "--config-path": args.config_path,
        "--config-name": args.config_name,
    }
    words = []
    for flag, value in flags.items():
        if value:
            words += [flag, value]
    return Task(words)


def _single(hydra: Hydra, name: str, args: argparse.Namespace) -> None:
    """Run one job, unless its config asks for a sweep."""
    config = hydra.config_loader.load_configuration(name, args.overrides, RunMode.RUN)
    if config.hydra.mode == RunMode.MULTIRUN and config.get("task") != "report":
        _sweep(hydra, name, args)
        return

    # Hydra makes the run directory before it calls the task, so the config is checked first.
    settings = check(resolved(config))
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[ConsoleHandler()])
    for warning in review.warnings(config):
        log.warning("%s", warning)
    if settings.task in ("plan", "report"):
        execute(config, Invocation())
        return
    with one_snapshot():
        _in_directory(hydra, config, settings, name, _task(args))


def _in_directory(
    hydra: Hydra, config: DictConfig, settings: Settings, name: str, task: Task
) -> None:
    run = RunDirectory(directory_for(settings))
    if run.is_read_only():
        # Hydra would write its log and its own copy of the config there.
        execute(config, Invocation())
        return
    is_new = not run.path.exists()
    with run.locked():
        error = _run(hydra, name, config, task)
        if isinstance(error, UserError) and is_new and run.state() is None:
            shutil.rmtree(run.path, ignore_errors=True)
    if error:
        raise error


def _run(hydra: Hydra, name: str, config: DictConfig, task: Task) -> Exception | None:
    """Run the job, and return its error if it fails.

    `Hydra.run` does the same, but composes the config again and prints a line before any error.
    """
    config.hydra.mode = RunMode.RUN
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    callbacks = Callbacks(config)
    callbacks.on_run_start(config=config, config_name=name)
    context = HydraContext(hydra.config_loader, callbacks)
    ended = run_job(task, config, "hydra.run.dir", None, context)
    callbacks.on_run_end(config=config, config_name=name, job_return=ended)
    if ended.status != JobStatus.FAILED:
        return None
    error: Exception = ended._return_value
    return error


def _sweep(hydra: Hydra, name: str, args: argparse.Namespace) -> None:
    if not hasattr(os, "fork"):
        raise UserError("Sweeps fork a process for each job, which this system can't. Use WSL.")
    code = hydra.multirun(name, _task(args), [*args.overrides, _MULTIRUN])
    if isinstance(code, int) and code:
        sys.exit(code)
