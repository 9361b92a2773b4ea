"""What llama.cpp has to know of each architecture: its sizes, and its tensors' names and order."""

from typing import Any

import torch
from torch import Tensor, nn

from runner.plugin_api import require

from ...models.shards import unlike_its_config_reason

# By `model_type`, llama.cpp's name for the architecture.
_ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gpt2": "gpt2",
}
# These only rescale each frequency, which llama.cpp's Llama reads from a tensor.
_RESCALED_ROTATIONS = ("llama3", "linear")


def unsupported_reason(model: nn.Module) -> str | None:
    config: Any = getattr(model, "config", None)
    kind = getattr(config, "model_type", None)
    if kind not in _ARCHITECTURES or not hasattr(model, "lm_head"):
        known = ", ".join(_ARCHITECTURES)
        return f"it is a {type(model).__name__}, and not a causal model of the types {known}"
    if kind == "gpt2":
        is_usual = config.scale_attn_weights and not config.scale_attn_by_inverse_layer_idx
        if not is_usual or config.activation_function not in ("gelu_new", "gelu_pytorch_tanh"):
            return "its attention or its activation is not GPT-2's usual one"
    else:
        rotation = config.rope_parameters.get("rope_type", "default")
        is_rescaled = rotation in _RESCALED_ROTATIONS and _ARCHITECTURES[kind] == "llama"
        if rotation != "default" and not is_rescaled:
            return f'its rotary positions are of the type "{rotation}"'
        if config.hidden_act != "silu":
            return f'its activation is "{config.hidden_act}", and not silu'
    return unlike_its_config_reason(model)


class GgufArchitecture:
    """A model that `unsupported_reason` has passed."""

    def __init__(self, model: Any) -> None:
        gguf = require("gguf", "gguf")
        self._model = model
        self._config = model.config
        self.name = _ARCHITECTURES[model.config.model_type]
        known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(known[self.name], model.config.num_hidden_layers)

    def tensor_name(self, key: str) -> str:
        name: str | None = self._names.get_name(key, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise KeyError(f'GGUF has no name for "{key}"')
        return name

    def row_order(self, key: str, rows: int) -> Tensor | None:
        """Return the order in which llama.cpp wants a tensor's rows, if it is not theirs.

        Its Llama rotates neighbouring channels of a head, where transformers pairs the two halves.
        """
        if self.name != "llama" or key.split(".")[-2] not in ("q_proj", "k_proj"):
            return None
        return torch.arange(rows).view(-1, 2, self._head_size // 2).transpose(1, 2).flatten()

    def extra_tensors(self) -> dict[str, Tensor]:
        if self.name == "gpt2" or self._config.rope_parameters["rope_type"] == "default":
            return {}
        exponents = torch.arange(0, self._head_size, 2) / self._head_size
        usual = self._config.rope_parameters["rope_theta"] ** -exponents
        return {"rope_freqs.weight": usual / self._model.model.rotary_emb.inv_freq.float().cpu()}

    def describe(self, writer: Any) -> list[str]:
        """Write the sizes, and return notes for the user."""
        config = self._config
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_vocab_size(config.vocab_size)
        context = config.max_position_embeddings
        if self.name == "gpt2":
            writer.add_context_length(context)
            writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
            writer.add_layer_norm_eps(config.layer_norm_epsilon)
            return []

        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        window = getattr(config, "sliding_window", None) or context
        writer.add_context_length(min(window, context))
        if window < context:
            return [f"llama.cpp has no sliding window here, so the context is {window} tokens."]
        return []

    @property
    def _head_size(self) -> int:
        config = self._config
        size = getattr(config, "head_dim", None)
        return int(size or config.hidden_size // config.num_attention_heads)
