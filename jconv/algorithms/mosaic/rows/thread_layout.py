"""How a value, (images, channels), lies in shared memory and over a block's threads."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any


@dataclasses.dataclass(frozen=True)
class ThreadLayout:
    """Moves (images, channels) values between shared memory and registers.

    With a multiplier, a value is every `multiplier`-th channel. The copy engine needs the channels as one axis and
    the interpreter cannot reshape a ref, so the interpreter's buffers have the multiplier's axis from the start.
    """

    images: int
    channels: int
    vector: int
    interpret: bool

    def shape(self, shape: Sequence[int], multiplier: int) -> tuple[int, ...]:
        split = self.interpret and multiplier > 1
        return (*shape[:-1], shape[-1] // multiplier, multiplier) if split else tuple(shape)

    def block(self, index: jax.Array, multiplier: int) -> Any:
        """The slice of the channel axis for one block of channels."""
        size = self.channels * (1 if self.interpret else multiplier)
        return pl.ds(index * size, size)

    def at(self, smem: Ref, index: tuple[Any, ...], m: int, multiplier: int) -> Ref:
        if multiplier > 1 and not self.interpret:
            smem = smem.reshape(*smem.shape[:-1], self.channels, multiplier)
        return smem.at[(*index, slice(None), m) if multiplier > 1 else index]

    def table(self, rows: int, multiplier: int, dtype: Any) -> Any:
        """Shared memory for some rows of channels, once for each image."""
        return plgpu.SMEM(self.shape((self.images, rows, self.channels * multiplier), multiplier), dtype)

    @property
    def of_values(self) -> Any:
        """Gives each thread the same lanes of every value, whatever its dtype."""
        return plgpu.Layout.WG_STRIDED((self.images, self.channels), vec_size=self.vector)

    def spread(self, value: jax.Array) -> jax.Array:
        return plgpu.layout_cast(value, self.of_values)

    def read(self, smem: Ref, index: tuple[Any, ...], m: int, multiplier: int) -> jax.Array:
        return self.spread(self.at(smem, index, m, multiplier)[...])

    def zeros(self, dtype: Any) -> jax.Array:
        return self.spread(jnp.zeros((self.images, self.channels), dtype))
