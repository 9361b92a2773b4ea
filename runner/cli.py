"""The `runner` command: Hydra's own flags, with our exit codes."""

import argparse
import logging
import shlex
import sys
from collections.abc import Sequence

from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from . import signals
from .config.compose import PRIMARY, make_hydra
from .config.settings import check, resolved
from .console import ConsoleHandler
from .errors import UserError
from .rundir import RunDirectory, directory_for
from .tasks import execute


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
    hydra = make_hydra([folder for folder in (args.config_dir, args.config_path) if folder])
    GlobalHydra.instance().initialize(hydra)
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
    elif args.multirun or "hydra.mode=MULTIRUN" in args.overrides:
        raise UserError("Sweeps are not there yet.")
    else:
        _single(hydra, name, args)


def _flags(args: argparse.Namespace) -> list[str]:
    """The flags that choose the config, for a command that repeats a job."""
    flags = {
        "--config-dir": args.config_dir,
        "--config-path": args.config_path,
        "--config-name": args.config_name,
    }
    return [word for flag, value in flags.items() if value for word in (flag, value)]


def _single(hydra: Hydra, name: str, args: argparse.Namespace) -> None:
    command = shlex.join([PRIMARY, *_flags(args), *args.overrides])

    def task(config: DictConfig) -> object:
        return execute(config, command)

    # Hydra makes the run directory before it calls the task, so the config is checked first.
    config = hydra.config_loader.load_configuration(name, args.overrides, RunMode.RUN)
    settings = check(resolved(config))
    if settings.task in ("plan", "report"):
        logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[ConsoleHandler()])
        task(config)
        return
    with RunDirectory(directory_for(settings)).locked():
        hydra.run(name, task, args.overrides)
