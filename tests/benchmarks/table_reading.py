"""CPU time and peak memory of reading a table of ten numbers and a label, in a fresh process.

Run: python -m tests.benchmarks.table_reading [--peer PYTHON]

The peer is another installation of this package, such as the last release. Without one, CSV is
compared with `numpy.loadtxt`, which reads nothing but plain numbers.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

JOB = """
import json, resource, sys, time
import numpy
from runner_plugins.data.csv import Csv
start = time.process_time()
{read}
seconds = time.process_time() - start
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps([seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)]))
"""
OURS = "Csv(path=sys.argv[1], target='label').load()"
NUMPY = "numpy.loadtxt(sys.argv[1], delimiter=',', skiprows=1)"


def write_table(file: Path, rows: int, spelling: str) -> None:
    values = np.random.RandomState(0).randn(rows, 10)
    header = ",".join([*(f"x{index}" for index in range(10)), "label"])
    table = np.column_stack([values, values[:, 0] > 0])
    np.savetxt(file, table, [spelling] * 10 + ["%d"], ",", header=header, comments="")


def measure(python: str, read: str, file: Path) -> list[float]:
    """Return the CPU seconds of `read`, and the whole process's peak resident memory in MiB."""
    command = [python, "-c", JOB.format(read=read), str(file)]
    done = subprocess.run(command, cwd=file.parent, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--peer", help="the Python of another installation")
    options = parser.parse_args()
    peer = (sys.executable, NUMPY)
    if options.peer:
        peer = (options.peer, OURS)
    print("| Numbers | Seconds | Peer's | Speed | Peak MiB | Peer's |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "table.csv"
        for spelling in ("%.17g", "%.6f", "%.3f"):
            write_table(file, options.rows, spelling)
            seconds, memory = measure(sys.executable, OURS, file)
            peer_seconds, peer_memory = measure(*peer, file)
            times = f"{seconds:.2f} | {peer_seconds:.2f} | {peer_seconds / seconds:.2f}x"
            print(f"| {spelling} | {times} | {memory:.0f} | {peer_memory:.0f} |")


if __name__ == "__main__":
    main()
