"""Peak memory of calibration as the number of batches grows. It should stay flat.

python -m tests.benchmarks.calibration_memory
"""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import torch

from runner.compression.lifecycle import compress
from runner_plugins.models.cnn import CNN

RULES = {
    "int8 inputs, minmax": {"quantize": {"activation_bits": 8}},
    "int8 inputs, mse": {"quantize": {"activation_bits": 8, "activation_range": "mse"}},
    "gptq": {"quantize": {"bits": 4, "algorithm": "gptq"}},
    "weighted k-means": {"palettize": {"algorithm": "weighted_kmeans"}},
}
COUNTS = (8, 128)


def peak_megabytes(rule, count):
    start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    batches = (torch.randn(64, 1, 28, 28) for _ in range(count))
    compress(CNN((1, 28, 28), 10), {"global_config": rule}, batches)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start) / 1024


def main():
    print(f"| Calibration | MB, {COUNTS[0]} batches | MB, {COUNTS[1]} batches | Ratio |")
    print("|---|---|---|---|")
    context = multiprocessing.get_context("fork")
    for label, rule in RULES.items():
        peaks = []
        for count in COUNTS:
            with ProcessPoolExecutor(1, context) as pool:
                peaks.append(pool.submit(peak_megabytes, rule, count).result())
        print(f"| {label} | {peaks[0]:.0f} | {peaks[1]:.0f} | {peaks[1] / peaks[0]:.2f} |")


if __name__ == "__main__":
    main()
