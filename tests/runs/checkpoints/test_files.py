import errno
import io
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from runner.errors import UserError
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.runs.directory import RunDirectory


def write(folder, epoch, **content):
    saved = CheckpointInfo(path=folder / f"model.{epoch:03d}.ckpt", epoch=epoch, step=7)
    files.write(saved, {"state_dict": {"w": torch.arange(300.0)}, **content})
    return saved


def test_the_epoch_is_read_from_the_file_not_its_name(tmp_path):
    write(tmp_path, 3).path.rename(tmp_path / "model.009.ckpt")
    assert [saved.epoch for saved in files.scan(tmp_path)] == [3]


def test_users_state_survives_loading_without_code(tmp_path):
    state = {
        "a": np.arange(3),
        "b": np.float32(2),
        "c": Path("x"),
        "d": OmegaConf.create({"e": [1]}),
    }
    path = write(tmp_path, 1, callbacks=state).path
    torch.load(path, weights_only=True)
    back = files.read(path)["callbacks"]
    assert (back.pop("a") == np.arange(3)).all()
    assert back == {"b": 2.0, "c": Path("x"), "d": {"e": [1]}}


class WithExtraState(torch.nn.Module):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def get_extra_state(self):
        return self.counts

    def set_extra_state(self, counts):
        self.counts = counts


def test_an_array_in_a_modules_extra_state_comes_back_as_one(tmp_path):
    state = WithExtraState(np.arange(3)).state_dict()
    back = files.read(write(tmp_path, 1, state_dict=state).path)["state_dict"]
    module = WithExtraState(None)
    module.load_state_dict(back)
    assert module.counts.tolist() == [0, 1, 2]
    assert back._metadata == state._metadata


def test_paths_may_be_keys_and_members_of_sets(tmp_path):
    state = {"scores": {Path("a"): 0.5, (Path("b"), 1): 2}, "seen": {Path("c"), "d"}}
    assert files.read(write(tmp_path, 1, callbacks=state).path)["callbacks"] == state


def test_a_half_written_checkpoint_of_a_searched_recipe_is_cleared_away(tmp_path):
    run = RunDirectory(tmp_path)
    kept = write(run.finetune / "recipe", 1).path
    kept.with_name(".model.002.ckpt.7.partial").write_bytes(b"half")
    with run.locked():
        assert list(kept.parent.iterdir()) == [kept]


def test_no_flipped_bit_or_cut_changes_what_is_loaded(tmp_path):
    saved = write(tmp_path, 1)
    whole, generator = saved.path.read_bytes(), random.Random(0)
    for attempt in range(150):
        damaged, at = bytearray(whole), generator.randrange(len(whole) - 10)
        if attempt % 5:
            damaged[at] ^= 1 << generator.randrange(8)
        saved.path.write_bytes(damaged if attempt % 5 else whole[: at * (attempt > 0)])
        assert files.scan(tmp_path) == []
    assert len(list(tmp_path.glob("*.damaged*"))) == 150


def test_a_newer_format_is_refused_and_left_in_place(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT", 2)
        saved = write(tmp_path, 1)
    with pytest.raises(UserError, match="newer release"):
        files.scan(tmp_path)
    assert saved.path.exists()


class FailingDisk(io.FileIO):
    """Fails at the read whose number is `reads_left`."""

    reads_left = 0

    def read(self, *size):
        FailingDisk.reads_left -= 1
        if FailingDisk.reads_left == 0:
            raise OSError(errno.EIO, "Input/output error")
        return super().read(*size)


@pytest.mark.parametrize("failing_read", [1, 2])
@pytest.mark.parametrize("writer", ["runner", "lightning"])
def test_a_failed_read_is_raised_and_the_file_stays(tmp_path, monkeypatch, writer, failing_read):
    path = write(tmp_path, 1).path
    if writer == "lightning":
        torch.save({"epoch": 0, "global_step": 7}, path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda path, mode: FailingDisk(path))
        for look in (lambda: files.scan(tmp_path), lambda: files.inspect_named(str(path))):
            FailingDisk.reads_left = failing_read
            with pytest.raises(OSError, match=r"Input/output error.*model\.001\.ckpt"):
                look()
    assert [saved.path for saved in files.scan(tmp_path)] == [path]


def test_a_verified_file_stays_when_torch_fails_to_map_it(tmp_path, monkeypatch):
    path = write(tmp_path, 1).path

    def fail(*args, **kwargs):
        raise RuntimeError("unable to mmap: Cannot allocate memory")

    monkeypatch.setattr(torch, "load", fail)
    with pytest.raises(RuntimeError, match="mmap"):
        files.scan(tmp_path)
    assert path.exists()


def test_the_signed_score_is_stored_under_its_released_key(tmp_path):
    saved = CheckpointInfo(path=tmp_path / "model.001.ckpt", epoch=1, signed_score=-0.5)
    files.write(saved, {})
    header = torch.load(saved.path, weights_only=True)["shrink_runner"]
    assert (
        " ".join(sorted(header)) == "batch epoch format merit model pretrain rewinds step stopped"
    )
    assert header["merit"] == -0.5
    assert files.inspect(saved.path) == saved


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_code_in_a_checkpoint_does_not_run(tmp_path):
    torch.save({"epoch": 0, "global_step": 1, "x": Payload(tmp_path / "ran")}, tmp_path / "a.ckpt")
    with pytest.raises(UserError, match=r"resume\.load"):
        files.inspect_named(str(tmp_path / "a.ckpt"))
    assert not (tmp_path / "ran").exists()
