"""A sweep's memory after 5 and 50 jobs, and the report's time and memory for 100 and 1,000 runs.

Run: python -m tests.benchmarks.sweep_scaling (Linux)
"""

import re
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from runner.report.write import write_report
from tests.command import QUICK
from tests.report.made_up import write_run


def resident_mb(pid: int | str) -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1000


def sweep_memory(root: Path) -> list[tuple[float, float]]:
    """Of the sweep's process and of the job's, when each job has been scored."""
    arguments = ["-m", *QUICK, "trainer.max_epochs=1", "seed=range(50)", f"output_root={root}"]
    command, found = [sys.executable, "-u", "-m", "runner", *arguments], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sweep:
        for line in sweep.stdout:
            if line.startswith("Timing"):
                # The sweep's process and the job's each have a marker there.
                pids = {marker.name for marker in root.glob(".running/*/*")}
                [job] = pids - {str(sweep.pid)}
                found.append((resident_mb(sweep.pid), resident_mb(job)))
    assert sweep.returncode == 0 and len(found) == 50
    return found


def report_cost(root: Path, count: int) -> tuple[float, float]:
    for number in range(count):
        recipe = number // 4
        figures = {"score": 0.5 + recipe * 7 % 40 / 100, "size": 50 + recipe, "seed": number % 4}
        write_run(root, f"run-{number}", f"recipe{recipe}", **figures)
    times = []
    for _ in range(3):
        started = time.process_time()
        write_report(root)
        times.append(time.process_time() - started)
    tracemalloc.start()
    write_report(root)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(times), peak / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        few, many = (report_cost(Path(scratch, str(count)), count) for count in (100, 1000))
        memory = sweep_memory(Path(scratch, "sweep"))
    print("| What | Few | Many | Ratio | Target |\n|---|---|---|---|---|")
    for what, small, large, unit, target in (
        ("The sweep's process, at job 5 and 50", memory[4][0], memory[49][0], "MB", "1.1"),
        ("The job's process, at job 5 and 50", memory[4][1], memory[49][1], "MB", "1.1"),
        ("The report's time, for 100 and 1,000 runs", few[0], many[0], "s", "10"),
        ("The report's allocations, for 100 and 1,000 runs", few[1], many[1], "MB", "10"),
    ):
        print(
            f"| {what} | {small:.1f} {unit} | {large:.1f} {unit} | {large / small:.2f} | {target} |"
        )


if __name__ == "__main__":
    main()
