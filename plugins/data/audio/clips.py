"""Decode sound files, and prepare a batch of them for a model."""

import logging
import math
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from runner.plugin_api import IGNORED, UserError, read_text, refuse, require, track

from ...models.hub import from_pretrained
from ..arrays import first_sample
from ..folders import FileType

log = logging.getLogger(__name__)
MAX_SECONDS = 600
_MAX_VALUES = 2**28  # of all channels
_SHORTEST_SECONDS = 0.05  # speech models look at windows of 25 ms
_LISTED_PROBLEMS = 10
_EXTENSIONS = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au")
TRANSCRIPT = ".txt"
CLIPS = FileType("sound clips", frozenset(_EXTENSIONS), "yes/1.wav", frozenset({TRANSCRIPT}))
# libsndfile reads what is left of a file that was cut off, and only notes so in its log.
_SHORT_DATA = re.compile(r"(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)")
_UNKNOWN_SIZE = 0x7FFF0000  # programs that write to a pipe declare this many bytes or more


@attrs.frozen(eq=False, slots=False)
class Clips(Dataset[Any]):
    """Files that are decoded when asked for.

    Attributes:
        labels: each clip's class, or what is said in it.
        pretrained: whose feature extractor makes the inputs. Without one they are the waveforms,
            [batch, samples], with silence after the shorter ones.
    """

    files: Sequence[str]
    labels: Sequence[int] | Sequence[str]
    sample_rate: int
    pretrained: str | None

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Any, Tensor]:
        return first_sample(self.fetch(torch.tensor([index])))

    def fetch(self, indices: Tensor) -> tuple[Tensor | dict[str, Tensor], Tensor]:
        """Return a whole batch of inputs and targets."""
        rows = indices.tolist()
        waves = [_resampled(*decode(self.files[row]), self.sample_rate) for row in rows]
        targets = _as_targets([self.labels[row] for row in rows])
        if not self.pretrained:
            return pad_sequence([torch.from_numpy(wave) for wave in waves], True), targets

        options = {}
        if window_seconds(self._extractor) is None:
            options["padding"] = "longest"
        inputs = self._extractor(
            waves, sampling_rate=self.sample_rate, return_tensors="pt", **options
        )
        return dict(inputs), targets

    @cached_property
    def _extractor(self) -> Any:
        return load_extractor(str(self.pretrained))


def _as_targets(labels: list[Any]) -> Tensor:
    if not isinstance(labels[0], str):
        return torch.tensor(labels)
    texts = [torch.tensor(list(text.encode()), dtype=torch.int64) for text in labels]
    return pad_sequence(texts, True, IGNORED)


def read_transcripts(files: list[str]) -> dict[str, str] | None:
    """Read `1.txt` beside `1.wav`, by clip. Return None if no clip has such a file."""
    paths = {file: _transcript_path(Path(file)) for file in files}
    missing = [path for path in paths.values() if not path.is_file()]
    if len(missing) == len(files):
        return None
    if missing:
        raise UserError(
            f"{missing[0]}: is missing. {len(missing)} of {len(files)} clips have no transcript. "
            "Give each clip one, or none."
        )
    return {file: read_text(path, encoding_key=None) for file, path in paths.items()}


def _transcript_path(clip: Path) -> Path:
    in_capitals = clip.with_suffix(TRANSCRIPT.upper())
    return in_capitals if in_capitals.is_file() else clip.with_suffix(TRANSCRIPT)


def load_extractor(pretrained: str) -> Any:
    return from_pretrained("AutoFeatureExtractor", pretrained, "data.pretrained")


def window_seconds(extractor: Any) -> float | None:
    """Return the length that an extractor pads or cuts every clip to, if it has one."""
    seconds: float | None = getattr(extractor, "chunk_length", None)
    return seconds


def check_clips(files: list[str], window: float | None) -> None:
    """Refuse the files that can't be decoded, and warn of those longer than `window` seconds."""
    require("soundfile", "audio")
    problems = []
    too_long = []
    for file in track(files, "Checking clips"):
        try:
            wave, rate = decode(file)
        except UserError as error:
            problems.append(str(error))
            if len(problems) == _LISTED_PROBLEMS:
                break
        else:
            if window and len(wave) > window * rate:
                too_long.append(file)
    refuse(problems)
    if too_long:
        log.warning(
            "The model hears only the first %g seconds of %d clip(s), such as %s. Split them.",
            window,
            len(too_long),
            too_long[0],
        )


def decode(file: str) -> tuple[NDArray[np.float32], int]:
    """Return a clip as the mean of its channels, from -1 to 1, and its sample rate in Hz."""
    soundfile = require("soundfile", "audio")
    try:
        with soundfile.SoundFile(file) as sound:
            rate = sound.samplerate
            if sound.frames > min(MAX_SECONDS * rate, _MAX_VALUES // sound.channels):
                raise UserError(
                    f"{file}: is over the limit of {MAX_SECONDS // 60} minutes, or does not "
                    "state its length. Split it into shorter clips."
                )
            is_cut_off = _is_cut_off(sound.extra_info)
            wave = sound.read(dtype="float32", always_2d=True).mean(axis=1)
    except soundfile.LibsndfileError as error:
        raise _broken(file, error.error_string.rstrip(".")) from error

    if is_cut_off:
        raise _broken(file, "it is cut off")
    if len(wave) < _SHORTEST_SECONDS * rate:
        raise _broken(file, f"it lasts less than {_SHORTEST_SECONDS} seconds")
    if not np.isfinite(wave).all():
        raise _broken(file, "it holds NaN or infinity")
    return wave, rate


def _is_cut_off(libsndfile_log: str) -> bool:
    sizes = _SHORT_DATA.search(libsndfile_log)
    if sizes is None:
        return False
    declared, present = map(int, sizes.groups())
    return present < declared < _UNKNOWN_SIZE


def _broken(file: str, cause: str) -> UserError:
    return UserError(f"{file}: can't be used as a sound clip ({cause}). Replace or remove it.")


def _resampled(wave: NDArray[np.float32], rate: int, wanted_rate: int) -> NDArray[np.float32]:
    if rate == wanted_rate:
        return wave
    from scipy.signal import resample_poly  # here, because it takes a second to import

    divisor = math.gcd(rate, wanted_rate)
    resampled = resample_poly(wave, wanted_rate // divisor, rate // divisor)
    return np.asarray(resampled, np.float32)
