"""A user's folder for sweeps to run in, and ways to look into it."""

import csv
import json
import shutil
import time
from pathlib import Path

from tests.command import QUICK

# The callback only watches, so a run with it has the same directory as a run without.
FAULTY = (*QUICK, "--config-dir", "conf", "callbacks=[fault]", "observers=[fault]")


def make(folder):
    folder.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("faults.py"), folder)
    (folder / "conf/callbacks").mkdir(parents=True)
    (folder / "conf/callbacks/fault.yaml").write_text("fault: {_target_: faults.Fault, kind: none}")
    return folder


def rows(folder):
    with (folder / "outputs/report.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def results(folder):
    paths = sorted(folder.glob("outputs/*/result.json"))
    return {path.parent: json.loads(path.read_text()) for path in paths}


def packed(folder):
    return {p.parent.name: p.read_bytes() for p in folder.glob("outputs/*/model.safetensors")}


def steps(folder):
    """The process id and the number of threads of each training step that was taken."""
    return [tuple(line.split()) for line in (folder / "steps").read_text().splitlines()]


def has_ended(pid, seconds=20):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return True
        except (FileNotFoundError, ProcessLookupError):
            return True
        time.sleep(0.05)
    return False
