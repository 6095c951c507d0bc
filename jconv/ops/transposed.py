"""The transposed convolution, which is the input gradient of the layer that it undoes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Unpack

import jax
from jax.typing import ArrayLike

from jconv.activations import ActivationLike
from jconv.errors import by
from jconv.layout import Layout
from jconv.ops.quantized import Operand, QuantizedLayer
from jconv.ops.shared import arguments
from jconv.ops.shared.arguments import IntsLike, Keywords, PaddingLike
from jconv.ops.shared.checks import check_call
from jconv.ops.shared.packing import Packing


@arguments.checks_keywords
def conv_transpose(
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    *,
    output_padding: IntsLike = 0,
    output_shape: Sequence[int] | None = None,
    groups: int = 1,
    residual: Operand | None = None,
    activation: ActivationLike = None,
    out_scale: ArrayLike | None = None,
    out_zero_point: ArrayLike = 0,
    **keywords: Unpack[Keywords],
) -> Any:
    """The adjoint of `conv` with the same `w` and keywords, plus `bias`.

    Along each axis, `x[i] * w[t]` is added to `y[i * stride + t * dilation - low]`, so padding crops. The result has
    `(size - 1) * stride + (taps - 1) * dilation + 1 - low - high + output_padding` cells; "SAME" gives `size * stride`.

    Args:
      x: (batch, *size, in).
      w: (*taps, out / groups, in); channels first, (in, out / groups, *taps), as in PyTorch. See `convert_filter` for
        Flax's and Equinox's.
      bias: (out,).
      output_padding: extra cells at the high end, fewer than the stride or the dilation.
      output_shape: the result's whole shape, instead of `output_padding`.
      residual: of the output's shape, added after the bias.
      activation: as in `fused_conv`.
      out_scale: for `Quantized` operands, which follow `quantized_conv`.
      out_zero_point: likewise.
      **keywords: as in `conv`. A `layout` triple names the axes of `x`, `w` and the result; `w`'s "O" is the axis that
        meets `x`.

    Examples:
      >>> x, w = jnp.array([1.0, 2.0]).reshape(1, 2, 1), jnp.array([1.0, 10.0, 100.0]).reshape(3, 1, 1)
      >>> jconv.conv_transpose(x, w, stride=2, padding=1, output_padding=1).ravel().tolist()
      [10.0, 102.0, 20.0, 200.0]
    """
    layer = QuantizedLayer.of(x, w, bias, residual, activation, out_scale, out_zero_point, keywords)
    keywords = layer.keywords.copy()
    packing = Packing.of(layer.x.shape, layer.w.shape, keywords.get("layout"))
    layout, rank = packing.layout, packing.layout.rank
    batch, channels, *size = layout.pick("x", packing.inner_shape("x", layer.x.shape))
    filters, per_group, *taps = layout.pick("w", packing.inner_shape("w", layer.w.shape))
    groups = arguments.integer("groups", groups, minimum=1)
    _check_channels(
        channels, filters, per_group, groups, packing.inner_shape("x", layer.x.shape), layer.w.shape, layout
    )
    if 0 in size:
        raise ValueError(f"x is {by(size)}, with no cells along one axis; only the batch may be empty")
    stride = arguments.per_axis("stride", keywords.get("stride", 1), rank)
    dilation = arguments.per_axis("dilation", keywords.get("dilation", 1), rank)
    extra = arguments.per_axis("output_padding", output_padding, rank, minimum=0)
    axes = _Axes(size, [(k - 1) * d + 1 for k, d in zip(taps, dilation)], stride, dilation)
    padding = keywords.get("padding", "VALID")

    def result_shape(out_size: Sequence[int]) -> tuple[int, ...]:
        return packing.outer_shape("y", layout.place("y", (batch, per_group * groups, *out_size)))

    out_size = axes.out_size(padding, extra)
    if output_shape is not None:
        asked, usual = arguments.shape("output_shape", output_shape), result_shape(out_size)
        asked_size = layout.pick("y", packing.inner_shape("y", asked))[2:] if len(asked) == len(usual) else out_size
        least, most = axes.size_range(padding, extra)
        if asked != result_shape(asked_size) or not all(a <= n <= b for a, n, b in zip(least, asked_size, most)):
            choice = f"from {result_shape(least)} to {result_shape(most)}" if least != most else f"{usual}"
            raise ValueError(f"output_shape is {asked}, but this x, w, stride and padding give a whole shape {choice}")
        out_size = asked_size
    elif any(not jax.export.is_symbolic_dim(n) and n < 1 for n in out_size):
        raise ValueError(f"padding crops a transposed convolution, and {padding!r} leaves {by(out_size)}; lower it")
    keywords["padding"] = axes.padding(padding, [n - e for n, e in zip(out_size, extra)])
    if layout.x != layout.y:
        keywords["layout"] = Layout(layout.y, layout.w, layout.x).dimension_numbers
    call = check_call(result_shape(out_size), layer.w.shape, layer.dtypes, groups=groups, **keywords)
    if call.spec.out_size != tuple(size):  # The extra cells have room for a window that x has no cell for.
        call = dataclasses.replace(call, spec=call.spec.with_out_size(tuple(size)))
    return layer.run(call, "input_grad")


@dataclasses.dataclass(frozen=True)
class _Axes:
    """The spatial axes of a transposed layer."""

    size: Sequence[int]
    reach: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]

    def padding(self, padding: PaddingLike, out_size: Sequence[int]) -> tuple[tuple[int, int], ...]:
        return arguments.padding(padding, out_size, self.reach, self.stride)

    def out_size(self, padding: PaddingLike, extra: Sequence[int]) -> tuple[int, ...]:
        if any(e > most for e, most in zip(extra, self._most_extra)):
            raise ValueError(
                f"output_padding={tuple(extra)} must be less than the stride, {tuple(self.stride)}, or the dilation, "
                f"{tuple(self.dilation)}; for more cells, pass a negative padding"
            )
        if _is_same(padding):
            return tuple(n * s + e for n, s, e in zip(self.size, self.stride, extra))
        axes = zip(self.size, self.stride, self.reach, self.padding(padding, self.size), extra)
        return tuple((n - 1) * s + reach - low - high + e for n, s, reach, (low, high), e in axes)

    def size_range(self, padding: PaddingLike, extra: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The least and the most that `output_shape` may ask for."""
        usual = self.out_size(padding, extra)
        if any(extra):
            return usual, usual
        if _is_same(padding):
            return tuple(n - s + 1 for n, s in zip(usual, self.stride)), usual
        return usual, self.out_size(padding, self._most_extra)

    @property
    def _most_extra(self) -> list[int]:
        return [max(s, d) - 1 for s, d in zip(self.stride, self.dilation)]


def _is_same(padding: PaddingLike) -> bool:
    return isinstance(padding, str) and padding.upper() in ("SAME", "SAME_LOWER")


def _check_channels(
    channels: int,
    filters: int,
    per_group: int,
    groups: int,
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    layout: Layout,
) -> None:
    if channels != filters:
        hint = "w is (*taps, out / groups, in), or with a channels-first layout (in, out / groups, *taps)"
        if channels == per_group * groups:
            source = "equinox" if layout.w[0] == 0 else "flax"
            target = "torch" if layout.w[0] == 0 else "jconv"
            hint = f"is w from {source.title()}? pass convert_filter(w, {source!r}, {target!r}, transposed=True)"
        elif layout.w[0] != 0 and x_shape[1] == w_shape[0]:
            hint = f"are x and w PyTorch's? pass layout='NC{'DHW'[3 - layout.rank :]}'"
        elif layout.w[0] != 0 and channels == w_shape[0]:
            hint = "is w from PyTorch? pass convert_filter(w, 'torch', 'jconv', transposed=True)"
        raise ValueError(f"x has {channels} channels but w, of shape {w_shape}, expects {filters}; {hint}")
    if channels % groups:
        raise ValueError(f"groups={groups} does not divide x's {channels} channels; give each group as many")
