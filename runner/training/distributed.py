"""Run a fit under DDP: the run's own process starts one process per device, and waits for them.

So only training is distributed. Compression and scoring happen once, on the checkpoint, and a
job behaves the same alone, in a sweep and from Python.
"""

import logging
import math
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs
import torch

from runner.config.settings import Settings, in_directory
from runner.config.targets import import_plugins
from runner.console import ConsoleHandler
from runner.errors import UserError
from runner.system import file_watch, signals
from runner.system.atomic import atomic_path
from runner.training.fit import Fit
from runner.training.fit_process import run_fit
from runner.training.trainers import Trainers
from runner.workload.lightning.quiet import isolate_lightning
from runner.workload.workload import Workload

# When one rank fails, the others have this long to end by themselves.
_GRACE_SECONDS = 5
_JOB_FILE = "job"


@attrs.frozen(kw_only=True)
class DistributedFit:
    """All that a rank is told. `devices` counts those of one node."""

    settings: Settings
    directory: Path
    trainer_objects: dict[str, Any]
    fit: Fit
    nodes: int
    devices: int

    @property
    def world_size(self) -> int:
        return self.nodes * self.devices


def launch(job: DistributedFit) -> None:
    """Start the ranks and wait for them. The first error of a rank is raised here."""
    if job.nodes > 1 and "SLURM_JOB_ID" not in os.environ:
        raise UserError(f"trainer.num_nodes={job.nodes}: several nodes need a Slurm allocation.")

    with tempfile.TemporaryDirectory(prefix=".ranks", dir=job.directory) as name:
        folder = Path(name).absolute()
        (folder / _JOB_FILE).write_bytes(pickle.dumps(job))
        environment = _environment(job)
        processes = [
            subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, start_new_session=True
            )
            for command in _commands(job, folder)
        ]
        exit_codes = _wait(processes)

        error_files = list(folder.glob("error*"))
        if error_files:
            earliest = min(error_files, key=lambda path: path.stat().st_mtime_ns)
            raise pickle.loads(earliest.read_bytes())
    if any(exit_codes):
        raise RuntimeError(f"The training processes ended with the codes {exit_codes}.")


def _commands(job: DistributedFit, folder: Path) -> list[list[str]]:
    """List a command for each local rank, or one `srun` that starts the ranks of all nodes."""
    command = [sys.executable, "-m", __name__, str(folder)]
    if job.nodes == 1:
        return [[*command, str(rank)] for rank in range(job.devices)]
    srun = [
        "srun",
        f"--nodes={job.nodes}",
        f"--ntasks={job.world_size}",
        f"--ntasks-per-node={job.devices}",
        "--overlap",
        "--kill-on-bad-exit",
    ]
    return [[*srun, *command]]


def _environment(job: DistributedFit) -> dict[str, str]:
    """Give the ranks this process's imports; on one node, also a share of its threads."""
    environment = dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(path for path in sys.path if path)
    if job.nodes == 1:
        threads = max(torch.get_num_threads() // job.devices, 1)
        environment.setdefault("OMP_NUM_THREADS", str(threads))
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment.setdefault("GLOO_SOCKET_IFNAME", loopback)
    return environment


def _wait(processes: list["subprocess.Popen[bytes]"]) -> list[int]:
    """Return the exit codes. Pass signals on meanwhile, and leave no process behind."""
    received_signals = []

    def pass_on(number: int) -> None:
        received_signals.append(number)
        for process in processes:
            process.terminate()

    try:
        with signals.handled(pass_on):
            _wait_for_end_or_failure(processes)
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    if received_signals:
        raise signals.Stopped(received_signals[0])
    return [process.returncode for process in processes]


def _wait_for_end_or_failure(processes: list["subprocess.Popen[bytes]"]) -> None:
    deadline = math.inf
    while time.monotonic() < deadline:
        exit_codes = [process.poll() for process in processes]
        if None not in exit_codes:
            return
        if any(exit_codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(0.05)


def _main_of_rank() -> None:
    """Run as `python -m ... FOLDER [RANK]`. An error that names its cause is left in the folder."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    folder = Path(sys.argv[1])
    rank = int(sys.argv[2] if len(sys.argv) > 2 else os.environ["SLURM_PROCID"])

    try:
        _run_rank(folder, rank)
    except (UserError, ArithmeticError, OSError) as error:
        with atomic_path(folder / f"error{rank}") as partial:
            partial.write_bytes(pickle.dumps(error))
        sys.exit(1)


def _exit_with_parent() -> None:
    """Wait for the parent's pipe, which closes however it ends.

    A rank that survived it would write to a directory that is no longer locked.
    """
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _run_rank(folder: Path, rank: int) -> None:
    job: DistributedFit = pickle.loads((folder / _JOB_FILE).read_bytes())
    settings = job.settings
    os.environ["LOCAL_RANK"] = str(rank % job.devices)
    os.environ["NODE_RANK"] = str(rank // job.devices)
    os.environ["WORLD_SIZE"] = str(job.world_size)
    if rank == 0:
        _log_to_console_and(job.directory / "runner.log")
    file_watch.join_parent()
    import_plugins(settings.plugins)

    backend = "gloo"
    if torch.cuda.is_available() and settings.trainer.get("accelerator") != "cpu":
        backend = "nccl"
    # The ranks meet in a file, so that no port is opened for it.
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group(backend, store, world_size=job.world_size, rank=rank)
    with isolate_lightning(), ExitStack() as stack:
        workload = Workload.of(in_directory(settings, job.directory))
        trainers = Trainers(settings, job.directory, job.trainer_objects)
        if rank == 0:
            stack.enter_context(trainers.loggers.session(ending="continuing"))
        run_fit(settings, workload, trainers, job.fit, rank, job.world_size)
    torch.distributed.destroy_process_group()


def _log_to_console_and(path: Path) -> None:
    file = logging.FileHandler(path, encoding="utf-8")
    file.setFormatter(logging.Formatter("[%(asctime)s][%(name)s][%(levelname)s] %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[ConsoleHandler(), file], format="%(message)s")


if __name__ == "__main__":
    _main_of_rank()
