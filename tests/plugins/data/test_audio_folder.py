import numpy as np
import pytest
import torch

from runner.errors import UserError
from runner_plugins.data.audio_folder import AudioFolder
from tests.plugins.data.samples import stored
from tests.plugins.models import tiny_models

soundfile = pytest.importorskip("soundfile")


def tone(rate, seconds=0.5):
    return np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate) / 2


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 16000), ("a.WAV", 44100), ("a.flac", 8000)])
def test_any_rate_and_two_channels_give_the_same_wave(tmp_path, name, rate):
    info = AudioFolder(path=tiny_models.clips(tmp_path / "clips")).load().info
    soundfile.write(tmp_path / name, np.stack([1.5 * tone(rate), 0.5 * tone(rate)], 1), rate)
    new = AudioFolder().read_inputs(tmp_path / name, stored(info))
    assert new.names == [name]
    np.testing.assert_allclose(new.samples[0][0][100:-100], tone(16000)[100:-100], atol=2e-3)


def test_whispers_features_are_its_extractors_and_a_long_clip_is_named(tmp_path, caplog):
    name = tiny_models.whisper(tmp_path / "model")
    info = AudioFolder(path=tiny_models.clips(tmp_path / "clips"), pretrained=name).load().info
    assert (info.kind, info.input_shape) == ("unlabelled", (8, 100))
    soundfile.write(tmp_path / "long.wav", tone(16000, 2), 16000, subtype="FLOAT")
    new = AudioFolder().read_inputs(tmp_path / "long.wav", stored(info))
    assert "only the first 1 seconds of 1 clip(s)" in caplog.text and "long.wav" in caplog.text
    extractor = tiny_models.hf.AutoFeatureExtractor.from_pretrained(name)
    expected = extractor(tone(16000, 2), sampling_rate=16000, return_tensors="pt").input_features
    torch.testing.assert_close(new.samples[0][0]["input_features"], expected[0])


def test_class_folders_take_the_models_labels_and_rate(tmp_path):
    name = tiny_models.sound_classifier(tmp_path / "model")
    for label in ("no", "yes"):
        tiny_models.clips(tmp_path / "clips" / label, 4)
    source = AudioFolder(path=str(tmp_path / "clips"), pretrained=name)
    splits = source.load()
    assert splits.info.class_names == ("yes", "no")
    assert splits.train.labels == [int("/no/" in file) for file in splits.train.files]
    new = source.read_inputs(tmp_path / "clips" / "no", stored(splits.info))
    inputs, _ = new.samples.fetch(torch.tensor([0, 1]))
    assert inputs["attention_mask"].sum(1).tolist() == [2000, 2200]

    tiny_models.clips(tmp_path / "clips" / "maybe", 1)
    with pytest.raises(UserError, match='"maybe" is not one of the 2 labels'):
        source.load()


def test_all_broken_clips_are_named_at_once(tmp_path):
    folder = tmp_path / "clips"
    tiny_models.clips(folder)
    (folder / "0.wav").write_text("not a sound")
    (folder / "1.wav").write_bytes((folder / "1.wav").read_bytes()[:5000])
    soundfile.write(folder / "2.wav", np.zeros(0), 16000)
    soundfile.write(folder / "3.wav", np.full(1600, np.nan), 16000, subtype="FLOAT")
    soundfile.write(folder / "4.wav", np.zeros(601_000), 1000)
    soundfile.write(folder / "5.flac", np.random.default_rng(0).random(20000), 16000)
    (folder / "5.flac").write_bytes((folder / "5.flac").read_bytes()[:20000])
    with pytest.raises(UserError) as refusal:
        AudioFolder(path=str(folder)).load()
    causes = ["not recognised", "cut off", "lasts less", "NaN", "10 minutes", "5.flac"]
    for index, (line, cause) in enumerate(zip(str(refusal.value).split("\n"), causes, strict=True)):
        assert line.startswith(f"{folder}/{index}.") and cause in line
