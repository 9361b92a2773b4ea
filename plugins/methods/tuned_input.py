"""A layer's input under `int8_tuned`: observed in calibration, then quantized as was chosen."""

from typing import Literal

import torch
from torch import Tensor

from runner.plugin_api import InputTransform, PackedInput, State, apply_input

# A checkpoint holds an index into this.
_KINDS: tuple[Literal["static", "token"] | None, ...] = (None, "static", "token")


class TunedInput(InputTransform):
    """Reads its form from the weight's state, which tied layers share and checkpoints carry.

    Attributes:
        bounds: [2, channels], the least and largest value of each input channel in calibration,
            with zero between them. A convolution's channels count as one.
    """

    def __init__(self) -> None:
        super().__init__(PackedInput(kind="token"))
        self.bounds: Tensor | None = None
        # A list, because the state is a child of the layer, not of this.
        self._states: list[State] = []

    @staticmethod
    def allocate() -> dict[str, Tensor]:
        """Create the tensor of the state that holds the input's kind, zero point and scale."""
        return {"input": torch.zeros(3, dtype=torch.int32)}

    @staticmethod
    def store(state: State, packed: PackedInput | None) -> None:
        """Write the input's form into the state. None leaves the input float."""
        fields = [0, 0, 0]
        if packed is not None:
            # As its bits: an integer buffer survives `model.half()`.
            scale = torch.tensor(packed.scale, dtype=torch.float32).view(torch.int32)
            fields = [_KINDS.index(packed.kind), packed.zero_point, int(scale)]
        state["input"].copy_(torch.tensor(fields))

    @staticmethod
    def stored(state: State) -> PackedInput | None:
        """Read what `store` wrote."""
        fields = state["input"].cpu()
        kind = _KINDS[int(fields[0])]
        if kind is None:
            return None
        scale = float(fields[2].view(torch.float32))
        return PackedInput(kind=kind, scale=scale, zero_point=int(fields[1]))

    @staticmethod
    def is_quantized(state: State) -> bool:
        return bool(state["input"][0])

    def bind(self, state: State) -> None:
        self._states = [state]

    def observe(self, x: Tensor) -> None:
        if "convolution" in self._states[0].layer.kind:
            x = torch.stack(x.aminmax())[:, None]
        rows = x.reshape(-1, x.shape[-1])
        low = rows.amin(dim=0).float().clamp(max=0)
        high = rows.amax(dim=0).float().clamp(min=0)
        if self.bounds is not None:
            low = torch.minimum(low, self.bounds[0])
            high = torch.maximum(high, self.bounds[1])
        self.bounds = torch.stack([low, high])

    def stays_float(self) -> bool:
        return not self.is_quantized(self._states[0])

    def packed(self) -> PackedInput | None:
        return self.stored(self._states[0])

    def forward(self, x: Tensor) -> Tensor:
        packed = self.packed()
        if packed is None:
            return x
        state = self._states[0]
        if not state["smoothing"]:
            return apply_input(packed, x)
        return apply_input(packed, x, state["column_scale"])
