"""A folder of sound clips, or a folder of them for each class, read lazily."""

import logging
from pathlib import Path
from typing import Annotated, Literal

import attrs

from runner.plugin_api import (
    Count,
    DataInfo,
    DataSource,
    GuideRequest,
    InputGuide,
    NewInputs,
    Positive,
    Range,
    Splits,
    UserError,
    tensors,
)

from ..models.hf.architecture import refuse_other_modality
from .audio.clips import CLIPS, Clips, check_clips, load_extractor, read_transcripts, window_seconds
from .folders import find_new_files, find_samples
from .guides.sounds import sound_guide
from .tabular.labels import Classes, is_classifier

log = logging.getLogger(__name__)
_DEFAULT_RATE = 16_000


@attrs.frozen(kw_only=True)
class AudioFolder(DataSource):
    path: str | None = None
    sample_rate: Annotated[int, Range(1000, 192_000)] | None = None
    classes: Classes = None
    pretrained: str | None = None
    batch_size: Positive = 4
    num_workers: Count = 0

    def __attrs_post_init__(self) -> None:
        if self.sample_rate and self.pretrained:
            raise UserError(
                f"data.sample_rate is set, but the clips are prepared as {self.pretrained} "
                "expects. Leave it out, or set data.pretrained=null."
            )

    def load(self) -> Splits:
        rate = self.sample_rate or _DEFAULT_RATE
        window = None
        if self.pretrained:
            refuse_other_modality(self.pretrained, "audio", self.path)
            extractor = load_extractor(self.pretrained)
            rate = extractor.sampling_rate
            window = window_seconds(extractor)
        samples = find_samples(self.path, CLIPS, self.classes, self.pretrained)
        check_clips(samples.files, window)

        class_names = samples.class_names
        kind: Literal["classification", "transcripts", "unlabelled"] = "unlabelled"
        splits = [Clips(files, labels, rate, self.pretrained) for files, labels in samples.splits()]
        # For a model that is no classifier, folders may be those of speakers.
        needs_no_classes = self.pretrained and not is_classifier(self.pretrained)
        said = read_transcripts(samples.files) if needs_no_classes or not class_names else None
        if said:
            kind = "transcripts"
            class_names = None
            splits = [attrs.evolve(one, labels=[said[f] for f in one.files]) for one in splits]
        elif class_names:
            kind = "classification"
        train, val, test = splits
        first_inputs, _ = test[0]
        log.info("%d clips, at %d Hz", len(samples.files), rate)
        info = DataInfo(
            kind=kind,
            input_shape=tuple(tensors(first_inputs)[0].shape),
            num_outputs=len(class_names or ()),
            class_names=class_names,
            preprocessing={"sample_rate": rate, "feature_extractor": self.pretrained},
        )
        return Splits(train=train, val=val or None, test=test, info=info)

    def input_guide(self, request: GuideRequest) -> InputGuide:
        return sound_guide(request)

    def read_inputs(self, path: Path, info: DataInfo) -> NewInputs:
        files, names = find_new_files(path, CLIPS)
        pretrained = info.preprocessing["feature_extractor"]
        window = None
        if pretrained:
            window = window_seconds(load_extractor(pretrained))
        check_clips(files, window)
        clips = Clips(files, [0] * len(files), info.preprocessing["sample_rate"], pretrained)
        return NewInputs(samples=clips, names=names)
