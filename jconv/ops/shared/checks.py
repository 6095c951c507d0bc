"""From a call's shapes and keywords to a checked `ConvCall`, or to an error in the user's terms."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jconv.errors import by, check_name
from jconv.layout import Layout
from jconv.ops.shared import arguments, hints
from jconv.ops.shared.arguments import IntsLike, LayoutLike, PaddingLike, PrecisionLike
from jconv.ops.shared.call import PADDING_MODES, ConvCall
from jconv.ops.shared.packing import Packing
from jconv.planning import options
from jconv.planning.options import AlgorithmLike
from jconv.spec import COPY_FACTOR, LARGEST_COPY, LONGEST_AXIS, ConvSpec


def check_call(
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    operand_dtypes: Sequence[np.dtype],
    *,
    stride: IntsLike = 1,
    padding: PaddingLike = "VALID",
    dilation: IntsLike = 1,
    groups: int = 1,
    layout: LayoutLike = None,
    padding_mode: str = "zeros",
    flip: bool = False,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    algorithm: AlgorithmLike = None,
) -> ConvCall:
    """Checks `conv`'s keywords against the shapes of its input and filter."""
    packing = Packing.of(x_shape, w_shape, layout)
    axes, x_shape, w_shape = packing.layout, packing.inner_shape("x", x_shape), packing.inner_shape("w", w_shape)
    batch, in_channels, *size = axes.pick("x", x_shape)
    out_channels, _, *taps = axes.pick("w", w_shape)
    groups = arguments.integer("groups", groups, minimum=1)
    _check_channels(x_shape, w_shape, axes, groups)
    if packing.block and out_channels % packing.block:
        raise ValueError(
            f"layout={layout!r} needs a multiple of {packing.block} channels, but w's first axis has {out_channels}; "
            "pad w with zero filters, or use layout='NCHW'"
        )
    if 0 in taps:
        raise ValueError(f"w has shape {tuple(w_shape)}, with no taps along one axis")
    if not isinstance(flip, bool | np.bool_):
        raise TypeError(f"flip must be True or False, but is {flip!r}")
    spec = ConvSpec(
        batch=batch,
        size=tuple(size),
        taps=tuple(taps),
        in_channels=in_channels,
        out_channels=out_channels,
        groups=groups,
        stride=arguments.per_axis("stride", stride, axes.rank),
        padding=(),
        dilation=arguments.per_axis("dilation", dilation, axes.rank),
        flip=bool(flip),
        layout=axes,
        compute_dtype=_compute_dtype(operand_dtypes, compute_dtype, out_dtype),
        precision=arguments.precision(precision),
    )
    spec = spec.replace(padding=arguments.padding(padding, spec.size, spec.reach, spec.stride))
    _check_fit(spec)
    if spec.is_too_long:
        raise ValueError(
            f"padding={spec.padding} takes x's {by(spec.size)} cells past the limit of {LONGEST_AXIS} along an axis; "
            "lower the padding or the dilation"
        )
    # A longer step is never taken: there is one output, or one tap.
    spec = spec.replace(stride=_at_most_an_axis(spec.stride, spec), dilation=_at_most_an_axis(spec.dilation, spec))
    if layout is None or isinstance(layout, str):
        hints.warn_of_swapped_filter(spec)

    check_name("padding_mode", padding_mode, PADDING_MODES, {name: ours for ours, name in PADDING_MODES.items()})
    border = ((0, 0),) * spec.rank
    if padding_mode != "zeros":
        if 0 in spec.size:
            raise ValueError(f"x is {by(spec.size)}, so padding_mode={padding_mode!r} has nothing to copy; use 'zeros'")
        border = tuple((max(low, 0), max(high, 0)) for low, high in spec.padding)
        bare, spec = (
            spec,
            spec.replace(
                size=tuple(n + low + high for n, (low, high) in zip(spec.size, border)),
                padding=tuple((min(low, 0), min(high, 0)) for low, high in spec.padding),
            ),
        )
        check_copy(f"padding_mode={padding_mode!r}", spec.x_shape, bare)
    return ConvCall(
        spec, _out_dtype(spec, out_dtype), options.current().forcing(algorithm), packing, padding_mode, border
    )


def check_copy(cause: str, shape: Sequence[int], spec: ConvSpec) -> None:
    """Refuses to make an array that only a stride, a dilation or padding has made huge."""
    if spec.dwarfed_by(shape):
        raise ValueError(
            f"{cause} needs an array {tuple(shape)} for this layer's {spec.multiply_adds} products; the limit is "
            f"{LARGEST_COPY} values, or {COPY_FACTOR} for each product and input. Lower the stride, dilation or padding"
        )


def _at_most_an_axis(steps: tuple[int, ...], spec: ConvSpec) -> tuple[int, ...]:
    if spec.replace(batch=1).is_symbolic or any(map(jax.export.is_symbolic_dim, steps)):
        return steps
    return tuple(min(step, max(n, LONGEST_AXIS)) for step, n in zip(steps, spec.size))


def _check_channels(x_shape: Sequence[int], w_shape: Sequence[int], layout: Layout, groups: int) -> None:
    channels, (out, per_group) = x_shape[layout.x[1]], layout.pick("w", w_shape)[:2]
    if channels != per_group * groups:
        expects = f"{per_group * groups}" + (f" ({per_group} in each of groups={groups})" if groups > 1 else "")
        raise ValueError(
            f"x has {channels} channels but w expects {expects}; {hints.for_channels(x_shape, w_shape, layout, groups)}"
        )
    if out % groups:
        raise ValueError(f"groups={groups} does not divide w's {out} output channels; give each group as many filters")


def _check_fit(spec: ConvSpec) -> None:
    padded = [n + low + high for n, (low, high) in zip(spec.size, spec.padding)]
    if any(not jax.export.is_symbolic_dim(n - reach) and n < reach for n, reach in zip(padded, spec.reach)):
        dilated = spec.reach != spec.taps
        fix = f"pass padding='SAME'{' or lower the dilation' if dilated else ', or check the layout'}"
        raise ValueError(
            f"w's {by(spec.taps)} taps span {by(spec.reach)}{f' at dilation={spec.dilation}' if dilated else ''}, "
            f"but x is only {by(padded)}{' once padded' if tuple(padded) != spec.size else ''}; "
            f"{hints.for_swapped_filter(spec) or fix}"
        )


def _compute_dtype(operand_dtypes: Sequence[np.dtype], given: DTypeLike | None, out: DTypeLike | None) -> np.dtype:
    promoted = jnp.result_type(*operand_dtypes)
    if given is None:
        # Whoever asks for 64 bits from integers expects sums that 32 would not hold.
        wide = out is not None and arguments.is_integer(promoted) and arguments.dtype("out_dtype", out).itemsize == 8
        return np.dtype("int64") if wide else promoted
    dtype = arguments.dtype("compute_dtype", given)
    if arguments.is_integer(dtype) and not (
        arguments.is_integer(promoted)
        and jnp.iinfo(dtype).min <= jnp.iinfo(promoted).min
        and jnp.iinfo(promoted).max <= jnp.iinfo(dtype).max
    ):
        raise TypeError(f"compute_dtype={dtype.name} cannot hold {promoted.name} operands; quantize or cast them first")
    return dtype


def _out_dtype(spec: ConvSpec, given: DTypeLike | None) -> np.dtype:
    if given is None:
        return spec.sum_dtype if spec.is_integer else spec.compute_dtype
    dtype = arguments.dtype("out_dtype", given)
    if arguments.is_integer(dtype) and not spec.is_integer:
        raise TypeError(f"out_dtype={dtype.name} would truncate {spec.compute_dtype.name} sums; ask for a float dtype")
    return dtype
