"""DDP: the run's own process starts one process per device for a fit, and waits for them.

So only training is distributed. Compression and scoring happen once, on the checkpoint, and a
job behaves the same alone, in a sweep and from Python.
"""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch

from runner.config.settings import Settings
from runner.config.targets import import_plugins
from runner.console import ConsoleHandler
from runner.errors import UserError
from runner.system import signals
from runner.system.atomic import atomic_path
from runner.training import fit as fitting
from runner.training.trainers import Trainers
from runner.workload.lightning.quiet import isolate_lightning
from runner.workload.workload import Workload

_SECONDS_TO_FOLLOW = 5


def launch(
    settings: Settings,
    directory: Path,
    objects: dict[str, Any],
    fit: fitting.Fit,
    nodes: int,
    devices: int,
) -> None:
    if nodes > 1 and "SLURM_JOB_ID" not in os.environ:
        raise UserError(f"trainer.num_nodes={nodes}: several nodes need a Slurm allocation.")
    with tempfile.TemporaryDirectory(prefix=".ranks", dir=directory) as name:
        folder = Path(name).absolute()
        order = (settings, directory, objects, fit, nodes, devices)
        (folder / "order").write_bytes(pickle.dumps(order))
        command = [sys.executable, "-m", __name__, str(folder)]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        if nodes > 1:
            spread = [f"--nodes={nodes}", f"--ntasks={nodes * devices}"]
            spread += [f"--ntasks-per-node={devices}", "--overlap", "--kill-on-bad-exit"]
            commands = [["srun", *spread, *command]]
        else:
            environment.setdefault(
                "OMP_NUM_THREADS", str(max(torch.get_num_threads() // devices, 1))
            )
            environment.setdefault(
                "GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo"
            )
            commands = [[*command, str(rank)] for rank in range(devices)]
        ranks = [
            subprocess.Popen(c, env=environment, stdin=subprocess.PIPE, start_new_session=True)
            for c in commands
        ]
        codes = _wait(ranks)
        for report in sorted(folder.glob("error*"), key=lambda path: path.stat().st_mtime_ns):
            raise pickle.loads(report.read_bytes())
    if any(codes):
        raise RuntimeError(f"The training processes ended with the codes {codes}.")


def _wait(ranks: list["subprocess.Popen[bytes]"]) -> list[int]:
    """Pass signals on, and end all processes when one fails."""
    received = []

    def forward(number: int) -> None:
        received.append(number)
        for rank in ranks:
            rank.send_signal(signals.SIGNALS[1])

    try:
        with signals.handled(forward):
            deadline = float("inf")
            while None in (codes := [r.poll() for r in ranks]) and time.monotonic() < deadline:
                if any(codes):
                    deadline = min(deadline, time.monotonic() + _SECONDS_TO_FOLLOW)
                time.sleep(0.05)
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    if received:
        raise signals.Stopped(received[0])
    return [rank.returncode for rank in ranks]


def _die_with_parent() -> None:
    """Its pipe closes however the parent ends. A survivor would write to a directory unlocked."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _serve(folder: Path, rank: int) -> None:
    settings, directory, objects, fit, nodes, devices = pickle.loads(
        (folder / "order").read_bytes()
    )
    ranks = nodes * devices
    place = {"LOCAL_RANK": rank % devices, "NODE_RANK": rank // devices, "WORLD_SIZE": ranks}
    os.environ.update({key: str(value) for key, value in place.items()})
    if rank == 0:
        file = logging.FileHandler(directory / "runner.log", encoding="utf-8")
        file.setFormatter(logging.Formatter("[%(asctime)s][%(name)s][%(levelname)s] %(message)s"))
        logging.basicConfig(
            level=logging.INFO, handlers=[ConsoleHandler(), file], format="%(message)s"
        )
    import_plugins(settings.plugins)
    on_gpu = torch.cuda.is_available() and settings.trainer.get("accelerator") != "cpu"
    # They meet in a file, so that no port is opened for it.
    torch.distributed.init_process_group(
        "nccl" if on_gpu else "gloo", (folder / "store").as_uri(), world_size=ranks, rank=rank
    )
    with isolate_lightning():
        fitting.run(
            settings,
            Workload.of(settings),
            Trainers(settings, directory, objects),
            fit,
            rank,
            ranks,
        )
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    threading.Thread(target=_die_with_parent, daemon=True).start()
    _rank = int(sys.argv[2] if len(sys.argv) > 2 else os.environ["SLURM_PROCID"])
    try:
        _serve(Path(sys.argv[1]), _rank)
    except (UserError, ArithmeticError, OSError) as _error:
        with atomic_path(Path(sys.argv[1], f"error{_rank}")) as _partial:
            _partial.write_bytes(pickle.dumps(_error))
        sys.exit(1)
