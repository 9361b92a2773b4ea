"""Tell from a model's config which class it is, what it is for and what it takes."""

import inspect
from typing import Any, Literal

import attrs

from runner.plugin_api import UserError, require

from ..hub import from_pretrained
from .sentence_files import has_sentence_files

Modality = Literal["text", "images", "audio"]

DATA_FOR: dict[Modality, str] = {
    "text": "data=lines, or data=table with data.text=COLUMN",
    "images": "data=image_folder",
    "audio": "data=audio_folder",
}
_MODALITY_OF_ARGUMENT: dict[str, Modality] = {
    "input_ids": "text",
    "pixel_values": "images",
    "input_features": "audio",
    "input_values": "audio",
}
# The end of a class's name, and its objective. The first that fits counts.
_KIND_BY_ENDING = {
    "ForTokenClassification": "tokens",
    "ForAudioFrameClassification": "tokens",
    "ForCTC": "tokens",
    "Classification": "classification",
    "ClassificationWithTeacher": "classification",
    "ForSemanticSegmentation": "segmentation",
    "ForObjectDetection": "detection",
    "ForCausalLM": "generation",
    "LMHeadModel": "generation",
    "ForConditionalGeneration": "generation",
    "EncoderDecoderModel": "generation",
    "MTModel": "generation",
    "Model": "embedding",
    "WithProjection": "embedding",
}
# Such a head served only to pretrain the encoder below it, which is what people use.
_PRETRAINING_ENDINGS = ("ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")


@attrs.frozen
class Architecture:
    """A model's saved config, the `transformers` class to load it as, and its objective."""

    config: Any
    model_class: Any
    kind: str

    @property
    def class_name(self) -> str:
        return str(self.model_class.__name__)

    @property
    def modalities(self) -> list[Modality]:
        """List the kinds of input that `forward` names."""
        arguments = inspect.signature(self.model_class.forward).parameters
        found = [_MODALITY_OF_ARGUMENT[name] for name in arguments if name in _MODALITY_OF_ARGUMENT]
        return list(dict.fromkeys(found))


def find_architecture(name: str, key: str = "model.name") -> Architecture:
    """Read the config of a hub name or a folder. `key` is the config key that holds `name`."""
    config = from_pretrained("AutoConfig", name, key)
    saved_as = next(iter(config.architectures or ()), "")
    if config.model_type == "timm_wrapper" and not saved_as:
        saved_as = "TimmWrapperForImageClassification"
    model_class = _transformers_class(saved_as)
    kind = _kind_of(saved_as)

    is_pretraining = saved_as.endswith(_PRETRAINING_ENDINGS)
    # Some embedders were saved with the head of the language model that they came from.
    embeds_by_its_files = kind == "generation" and has_sentence_files(name)
    if not saved_as or is_pretraining or embeds_by_its_files:
        model_class = _auto_class("MODEL_MAPPING", config)
        kind = "embedding"
    elif model_class is None and kind == "generation":  # a name of an early transformers
        mapping = "MODEL_FOR_CAUSAL_LM_MAPPING"
        if config.is_encoder_decoder:
            mapping = "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"
        model_class = _auto_class(mapping, config)
    if model_class is None:
        raise UserError(
            f'{key}={name}: transformers has no class for "{saved_as or config.model_type}". '
            "Upgrade transformers. Models that bring their own code are not loaded."
        )
    return Architecture(config, model_class, kind)


def refuse_other_modality(pretrained: str, modality: Modality, path: object) -> None:
    """Refuse the data at `path` if the model that `data.pretrained` names takes another kind."""
    config = from_pretrained("AutoConfig", pretrained, "data.pretrained")
    # A model of the user's own may borrow just the preprocessing of a class that we can't load.
    if not any(map(_transformers_class, config.architectures or ())):
        return
    takes = find_architecture(pretrained, "data.pretrained").modalities
    if takes and modality not in takes:
        raise UserError(
            f"data.path={path}: is read as {modality}, but {pretrained} takes {takes[0]}. "
            f"Use {DATA_FOR[takes[0]]}, or choose a model for {modality}."
        )


def _kind_of(class_name: str) -> str:
    for ending, kind in _KIND_BY_ENDING.items():
        if class_name.endswith(ending):
            return kind
    return "outputs"


def _transformers_class(name: str) -> Any:
    """Look a name up. It comes from a file, so it may pick nothing but a model."""
    transformers = require("transformers", "hf")
    found = getattr(transformers, name, None)
    if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
        return found
    return None


def _auto_class(mapping: str, config: Any) -> Any:
    found = getattr(require("transformers", "hf"), mapping).get(type(config), None)
    if isinstance(found, tuple):
        return found[0]
    return found
