"""How a causal, T5 or Whisper model writes: its prompts, its first tokens and its last."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from runner.plugin_api import Decode, Generation, Inputs, OpenDecoder, Prompt, UserError, Written

from .cache import TorchDecoder, as_batch, cache_argument
from .generation import end_tokens, named_inputs, positions


def generation_of(
    model: Any, tokenizer: Callable[[], Any], *, exports_cache: bool
) -> Generation | None:
    """Return None for a model that keeps something else than keys and values between tokens."""
    if cache_argument(model) is None:
        return None
    return _GreedyGeneration(
        tokenizer=tokenizer,
        settings=model.generation_config,
        main_input=model.main_input_name,
        has_encoder=model.config.is_encoder_decoder,
        positions=positions(model),
        ends=frozenset(end_tokens(model)),
        exports_cache=exports_cache,
    )


@attrs.frozen(kw_only=True, slots=False)
class _GreedyGeneration(Generation):
    """Of the model's generation `settings` it follows the first, last and suppressed tokens."""

    tokenizer: Callable[[], Any]
    settings: Any
    main_input: str
    has_encoder: bool
    positions: int
    ends: frozenset[int]
    exports_cache: bool

    def prompt(self, text: str, *, chat: bool) -> Prompt:
        if self.main_input != "input_ids":
            raise UserError("this model reads no text. Give its own inputs as predict.input.")
        tokenizer = self.tokenizer()
        if chat and not tokenizer.chat_template:
            raise UserError("this model has no chat template. Set generate.chat=false.")
        if chat:
            message = {"role": "user", "content": text}
            text = tokenizer.apply_chat_template(
                [message], tokenize=False, add_generation_prompt=True
            )
        tokens = tokenizer.encode(text, add_special_tokens=not chat, verbose=False)
        if not 0 < len(tokens) < self.positions:
            raise UserError(
                f"it has {len(tokens)} tokens, and this model takes from 1 to {self.positions - 1}."
            )
        ids = as_batch(tokens)
        return self.prompts({"input_ids": ids, "attention_mask": torch.ones_like(ids)})[0]

    def prompts(self, inputs: Inputs) -> list[Prompt]:
        named = named_inputs(self.main_input, inputs)
        named = {name: named[name] for name in named if not name.startswith("decoder_")}
        prompts = []
        for row in range(len(named[self.main_input])):
            sample = {name: values[row : row + 1] for name, values in named.items()}
            if self.main_input == "input_ids" and "attention_mask" in sample:
                is_real = sample["attention_mask"][0].bool()
                sample = {name: values[:, is_real] for name, values in sample.items()}
            length = sample[self.main_input].shape[-1]
            if self.has_encoder:
                start = [self.settings.decoder_start_token_id]
                prompts.append(Prompt(context=sample, tokens=start, length=length))
            else:
                tokens = sample["input_ids"][0].tolist()
                prompts.append(Prompt(context=None, tokens=tokens, length=length))
        return prompts

    def write(self, open_decoder: OpenDecoder, prompt: Prompt, max_tokens: int) -> Written:
        decode = open_decoder(prompt.context)
        tokens = list(prompt.tokens)
        logits = decode(tokens, 0)
        forced = self._forced_tokens(logits)
        if forced:
            logits = decode(forced, len(tokens))
            tokens += forced

        start = len(tokens)
        end = max(min(start + max_tokens, self.positions), start + 1)
        suppressed = list(self.settings.suppress_tokens or ())
        token = _top(logits, [*suppressed, *(self.settings.begin_suppress_tokens or ())])
        while token not in self.ends:
            tokens.append(token)
            if len(tokens) == end:
                break
            token = _top(decode([token], len(tokens) - 1), suppressed)
        text = self._text(tokens, start)
        return Written(text=text, tokens=len(tokens) - start, is_cut=len(tokens) == end)

    def _forced_tokens(self, first_logits: Tensor) -> list[int]:
        """List what follows the start token. Whisper is asked which language it hears."""
        settings = self.settings
        forced = []
        if self.has_encoder and settings.forced_bos_token_id is not None:
            forced.append(settings.forced_bos_token_id)
        if getattr(settings, "is_multilingual", False) and hasattr(settings, "lang_to_id"):
            languages = list(settings.lang_to_id.values())
            forced.append(languages[int(first_logits[languages].argmax())])
            forced.append(settings.task_to_id["transcribe"])
        if getattr(settings, "no_timestamps_token_id", None) is not None:
            forced.append(settings.no_timestamps_token_id)
        return forced

    def _text(self, tokens: list[int], start: int) -> str:
        """Decode what is new. On its own, its first token might lose the space before it."""
        decode = self.tokenizer().decode
        whole: str = decode(tokens, skip_special_tokens=True)
        if self.has_encoder:
            return whole.strip()
        prompt = decode(tokens[:start], skip_special_tokens=True)
        if whole.startswith(prompt):
            return whole.removeprefix(prompt)
        return str(decode(tokens[start:], skip_special_tokens=True))

    def in_torch(self, model: nn.Module, context: Inputs | None) -> Decode:
        return TorchDecoder(model, context)

    def without_cache(
        self, run: Callable[[Inputs], list[Tensor]], takes_mask: bool, context: Any
    ) -> Decode:
        seen: list[int] = []

        def decode(tokens: Sequence[int], position: int) -> Tensor:
            seen[position:] = tokens
            ids = as_batch(seen)
            mask = torch.ones_like(ids)
            inputs: Inputs = ids
            if context is not None:
                inputs = {**context, "decoder_input_ids": ids, "decoder_attention_mask": mask}
            elif takes_mask:
                inputs = {"input_ids": ids, "attention_mask": mask}
            return run(inputs)[0][0, -1]

        return decode


def _top(logits: Tensor, suppressed: list[int]) -> int:
    allowed = logits.clone()
    allowed[[token for token in suppressed if token < len(logits)]] = -math.inf
    return int(allowed.argmax())
