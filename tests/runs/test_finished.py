"""A finished run is checked cheaply: without torch, and with one walk over its data."""

import json
import subprocess
import sys

import pytest
import torch

from runner.pipeline.batch_digests import of_batch

COUNTING = """
import json, sys
from runner.cli import main

listed = []
sys.addaudithook(lambda event, args: event in ("os.scandir", "os.listdir") and listed.append(args))
main(sys.argv[1:])
walks = [path for (path,) in listed if str(path).rstrip("/").endswith("shards")]
print(json.dumps({"walks": len(walks), "torch": "torch" in sys.modules}))
"""


@pytest.mark.parametrize("named", [(), ("data.root=shards",)], ids=["in code", "in the config"])
def test_one_walk_and_no_torch(mine, named):
    mine.run("data.how=glob", *named)
    words = ["--config-dir", "conf_", "experiment=mine", "data.how=glob", *named]
    command = [sys.executable, "-c", COUNTING, *words]
    done = subprocess.run(command, cwd=mine.folder, capture_output=True, text=True, check=True)
    assert "This run is finished" in done.stdout + done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == {"walks": 1, "torch": False}


def test_a_batchs_digest_ignores_rounding_and_nothing_else():
    images, labels = torch.randn(32, 3, 64, 64), torch.arange(32)
    digest = of_batch({"x": images, "y": labels})
    assert digest.is_like(of_batch({"x": images.nextafter(torch.randn_like(images)), "y": labels}))
    one_pixel = images.clone()
    one_pixel[5, 1, 2, 3] += 1
    for x, y in ((one_pixel, labels), (images.flip(0), labels), (images, labels.flip(0))):
        assert not digest.is_like(of_batch({"x": x, "y": y}))
