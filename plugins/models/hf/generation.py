"""Generate greedily: the tokens that a decoder is compared on, and the text of `task=predict`."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from runner.plugin_api import Inputs

from ..hub import silence_transformers

log = logging.getLogger(__name__)
COMPARED_TOKENS = 64
ANSWER_TOKENS = 256
CONTINUED_TOKENS = 64
_LONGEST_DECODER_PROMPT = 4  # Whisper's: start, language, task and no timestamps


@attrs.define(slots=False, eq=False)
class DecoderInputs:
    """Adds the float model's own output to a batch, as the tokens that the decoder has seen so far.

    A compressed model is then asked for each next token of the same text, so that one early
    difference does not make all later tokens differ.

    Attributes:
        load_model: gives the model that generates. It is called at first use.
    """

    load_model: Callable[[], nn.Module]
    _tokens_by_sample: dict[bytes, list[int]] = attrs.field(factory=dict, init=False)

    def __call__(self, inputs: Inputs) -> Inputs:
        if isinstance(inputs, Mapping) and "decoder_input_ids" in inputs:
            return inputs
        named = self._by_name(inputs)
        device = next(iter(named.values())).device
        keys = _sample_keys(named)
        new_rows = [row for row, key in enumerate(keys) if key not in self._tokens_by_sample]
        if new_rows:
            new = {name: values[new_rows] for name, values in named.items()}
            with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
                generated = _generate(self._model.to(device), new, COMPARED_TOKENS)
            for row, tokens in zip(new_rows, generated, strict=True):
                # The last token is only ever predicted. An export needs two positions at least.
                self._tokens_by_sample[keys[row]] = tokens[: max(len(tokens) - 1, 2)]

        rows = [torch.tensor(self._tokens_by_sample[key], device=device) for key in keys]
        masks = [torch.ones_like(row) for row in rows]
        return {
            **named,
            "decoder_input_ids": pad_sequence(rows, batch_first=True),
            "decoder_attention_mask": pad_sequence(masks, batch_first=True),
        }

    @cached_property
    def _model(self) -> Any:
        # This may happen in the middle of a step, whose random numbers must stay the same.
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            model = self.load_model()
        model.eval()
        return model

    def _by_name(self, inputs: Inputs) -> dict[str, Tensor]:
        if isinstance(inputs, Mapping):
            return dict(inputs)
        return named_inputs(self._model.main_input_name, inputs)


def decoded_answers(tokenizer: Callable[[], Any], model: Any, inputs: Inputs) -> dict[str, Any]:
    """Give the text that an encoder and a decoder make of each sample."""
    named = named_inputs(model.main_input_name, inputs)
    encoder_inputs = {name: named[name] for name in named if not name.startswith("decoder_")}
    generated = _generate(model, encoder_inputs, ANSWER_TOKENS)
    unfinished = sum(tokens[-1] not in end_tokens(model) for tokens in generated)
    if unfinished:
        log.warning("%d answer(s) reached the limit on their length, and are cut.", unfinished)
    texts = tokenizer().batch_decode(generated, skip_special_tokens=True)
    return {"text": [text.strip() for text in texts]}


def continued_answers(tokenizer: Callable[[], Any], model: Any, inputs: Inputs) -> dict[str, Any]:
    """Give the text with which a causal model goes on from each sample."""
    named = named_inputs(model.main_input_name, inputs)
    token_ids = named["input_ids"]
    masks = named.get("attention_mask", torch.ones_like(token_ids)).bool()
    most = positions(model)
    count = min(CONTINUED_TOKENS, most // 2)
    texts = []
    # One at a time, because padding would stand between a text and what follows it.
    for row, mask in zip(token_ids, masks, strict=True):
        prompt = row[mask][-(most - count) :].unsqueeze(0)
        batch = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
        new_tokens = _greedy(model, batch, count)[0, prompt.shape[1] :]
        texts.append(tokenizer().decode(new_tokens, skip_special_tokens=True))
    return {"text": texts}


def _generate(model: Any, inputs: dict[str, Tensor], most: int) -> list[list[int]]:
    """Return each sample's decoder tokens, from the start token to the end token."""
    count = max(min(most, positions(model) - _LONGEST_DECODER_PROMPT), 1)
    ends = end_tokens(model)
    sequences = []
    for tokens in _greedy(model, inputs, count).tolist():
        # From 1, because some decoders start with the end token.
        stops = [index for index in range(1, len(tokens)) if tokens[index] in ends]
        sequences.append(tokens[: min(stops, default=len(tokens)) + 1])
    return sequences


def _greedy(model: Any, inputs: dict[str, Tensor], count: int) -> Tensor:
    # `generate` calls the encoder directly, past the hook that casts the model's inputs.
    cast = {
        name: values.to(model.config.dtype) if values.is_floating_point() else values
        for name, values in inputs.items()
    }
    with torch.no_grad(), silence_transformers():
        generated = model.generate(
            **cast,
            max_new_tokens=count,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            return_dict_in_generate=True,  # or Whisper leaves its prompt out
        )
    sequences: Tensor = generated["sequences"]
    return sequences


def named_inputs(main_input: str, inputs: Any) -> dict[str, Tensor]:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    if isinstance(inputs, Tensor):
        inputs = [inputs]
    return dict(zip((main_input, "attention_mask"), inputs, strict=False))


def end_tokens(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    if isinstance(ends, int):
        return [ends]
    return list(ends or ())


def positions(model: Any) -> int:
    """Return how many tokens the decoder can take."""
    config = model.config.get_text_config(decoder=True)
    for name in ("max_target_positions", "max_position_embeddings"):
        count = getattr(config, name, None) or 0
        if count > 0:
            return int(count)
    return 2**20


def _sample_keys(inputs: dict[str, Tensor]) -> list[bytes]:
    """Hash each sample without its padding, so that it is known again in another batch."""
    mask = inputs.get("attention_mask")
    keys = []
    for row in range(len(next(iter(inputs.values())))):
        digest = hashlib.blake2b(digest_size=16)
        for values in inputs.values():
            sample = values[row]
            if mask is not None and values.shape == mask.shape:
                sample = sample[mask[row].bool()]
            digest.update(sample.detach().cpu().flatten().view(torch.uint8).numpy().tobytes())
        keys.append(digest.digest())
    return keys
