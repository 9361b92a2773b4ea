"""Peak memory and time of a whole `data=image_folder` job, and of one with ten times the images.

Run: python -m tests.benchmarks.image_scaling
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

SIDE = 64
CLASSES = 4


def write_images(folder: Path, count: int) -> None:
    random = np.random.RandomState(0)
    for number in range(count):
        label = number % CLASSES
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        blotches = Image.fromarray(random.randint(0, 64 * (label + 1), (12, 12, 3), np.uint8))
        image = blotches.resize(tuple(random.randint(160, 320, 2).tolist()))
        image.save(folder / str(label) / f"{number}.jpg")


def measure(folder: Path) -> tuple[float, float]:
    """The job's peak resident memory in MiB, and its seconds."""
    overrides = [f"data.path={folder}", f"data.size={SIDE}", f"output_root={folder}-outputs"]
    command = [sys.executable, "-m", "runner", "data=image_folder", "trainer.max_epochs=1"]
    start = time.perf_counter()
    with subprocess.Popen([*command, *overrides], stdout=sys.stderr) as job:
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit(f"The job on {folder} failed.")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), (
        time.perf_counter() - start
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=600, help="in the smaller job")
    few = parser.parse_args().images
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for count in (few, 10 * few):
            write_images(Path(scratch) / f"images{count}", count)
            results[count] = measure(Path(scratch) / f"images{count}")
    print("| Images | All inputs as float32, MiB | Peak memory, MiB | Seconds |\n|---|---|---|---|")
    for count, (memory, seconds) in results.items():
        print(f"| {count} | {count * 3 * SIDE**2 * 4 / 2**20:.0f} | {memory:.0f} | {seconds:.1f} |")
    memory, seconds = np.divide(results[10 * few], results[few])
    print(f"| ratio | 10 | {memory:.3f} (target: under 1.2) | {seconds:.2f} (at most 10) |")


if __name__ == "__main__":
    main()
