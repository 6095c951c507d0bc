"""The description of the elementwise work that is computed together with a depthwise convolution.

    z = conv(input_activation(x * input_scale + input_bias), w) + bias + residual
    y = activation(z)

Arrays go by those names. `sum` and `squares` are the sums of `y` and of its square in each channel, `gate` is what the
activation's slope is read from, and a name with a `d` in front is a tangent or a gradient.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

from jconv.layout import Role

ROLE_OF: dict[str, Role] = {"x": "x", "dx": "x", "w": "w", "dw": "w"}
ROLE_OF |= dict.fromkeys(("y", "dy", "z", "gate", "residual"), "y")
"""Every other array has one value for each channel."""

CHANNELS_OF: dict[str, Role] = dict.fromkeys(("input_scale", "input_bias", "dinput_scale", "dinput_bias"), "x")
CHANNELS_OF |= dict.fromkeys(("bias", "dbias", "sum", "squares"), "y")


def gradients_among(names: Collection[str]) -> tuple[bool, bool]:
    """Whether these derivatives go through the convolution's input, and whether through its filter."""
    return any(name in names for name in ("dx", "dinput_scale", "dinput_bias")), "dw" in names


@dataclasses.dataclass(frozen=True, repr=False)
class Fusion:
    """What one fused primitive takes and gives, in order. Activations are names in `activations.NAMED`."""

    operands: tuple[str, ...] = ()
    results: tuple[str, ...] = ()
    input_activation: str | None = None
    activation: str | None = None

    def replace(self, **changes: Any) -> "Fusion":
        return dataclasses.replace(self, **changes)

    @property
    def has_prologue(self) -> bool:
        return self.input_activation is not None or "input_scale" in self.operands or "input_bias" in self.operands

    @property
    def gate(self) -> str:
        """The result that serves as `gate`. A ReLU's slope shows in its output, which saves storing `z`."""
        return "y" if self.activation in (None, "relu", "relu6") else "z"

    @property
    def steps(self) -> list[str]:
        """The work around the convolution, in a user's words."""
        given = lambda *names: [name for name in names if name in self.operands or f"d{name}" in self.results]
        before = [*given("input_scale", "input_bias"), *filter(None, [self.input_activation])]
        after = [*given("bias", "residual"), *filter(None, [self.activation]), *["moments"] * ("sum" in self.results)]
        return [*before, "conv", *after]

    def __repr__(self) -> str:
        return f"Fusion({' '.join(self.operands)} -> {' '.join(self.results)}: {', '.join(self.steps)})"
