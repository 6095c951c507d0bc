"""Turns each keyword, in all the forms that users write it, into its one canonical form."""

import difflib
import functools
import inspect
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypedDict, TypeVar, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jconv import promotion
from jconv.errors import check_name, dtype_or_none
from jconv.ir import precisions
from jconv.layout import Layout
from jconv.planning.options import AlgorithmLike

F = TypeVar("F", bound=Callable[..., Any])

IntsLike = int | Sequence[int]
PaddingLike = str | int | Sequence[int | Sequence[int]]
LayoutLike = str | Sequence[str] | lax.ConvDimensionNumbers | None
PrecisionLike = str | lax.Precision | Sequence[str | lax.Precision] | None

FLOAT_DTYPES = tuple(map(jnp.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))

BLOCKED_LAYOUTS = {"NCHW4": 4, "NCHW32": 32, "NCHW64": 64}
_CHANNELS_FIRST = ("NCW", "NCHW", "NCDHW")
_CHANNELS_LAST = ("NWC", "NHWC", "NDHWC")

# What other libraries call our keywords, where the spelling gives no clue.
_FOREIGN_KEYWORDS = {
    "feature_group_count": "groups",
    "dimension_numbers": "layout",
    "data_format": "layout",
    "preferred_element_type": "out_dtype",
    "dtype": "compute_dtype",
    "pads": "padding",
    "window_strides": "stride",
    "kernel_dilation": "dilation",
    "weight": "w",
    "kernel": "w",
}
# Keywords that a function lacks because jconv does their job in another way.
_ELSEWHERE = {
    "lhs_dilation": "call conv_transpose with that stride, or conv_general_dilated",
    "input_dilation": "call conv_transpose with that stride, or conv_general_dilated",
    "activation": "fused_conv takes it",
    "residual": "fused_conv takes it",
    "kernel_size": "the taps are read from w's shape",
    "offset_groups": "deform_conv reads their number from offset's shape",
}


class ArithmeticKeywords(TypedDict, total=False):
    """The keywords of `conv` that leave its windows alone."""

    layout: LayoutLike
    flip: bool
    compute_dtype: DTypeLike | None
    out_dtype: DTypeLike | None
    precision: PrecisionLike
    algorithm: AlgorithmLike


class Keywords(ArithmeticKeywords, total=False):
    """The keywords of `conv` that its siblings share."""

    stride: IntsLike
    padding: PaddingLike
    dilation: IntsLike
    padding_mode: str


def check_keywords(function: str, keywords: Iterable[str], known: Collection[str] = Keywords.__annotations__) -> None:
    for keyword in keywords:
        if keyword not in known:
            near = difflib.get_close_matches(_FOREIGN_KEYWORDS.get(keyword, keyword), known, n=1, cutoff=0.7)
            fix = f"did you mean {near[0]!r}?" if near else f"it takes {', '.join(known)}"
            raise TypeError(f"{function} has no keyword {keyword!r}; {_ELSEWHERE.get(keyword, fix)}")


def checks_keywords(function: F) -> F:
    """Answers a keyword that neither the signature nor its `**keywords: Unpack[...]` has with the nearest that does.

    As the way into every public op, it also runs the op under JAX's standard promotion.
    """
    known: list[str] = []
    for name, parameter in inspect.signature(function).parameters.items():
        known += (
            get_args(parameter.annotation)[0].__annotations__ if parameter.kind is parameter.VAR_KEYWORD else [name]
        )

    @functools.wraps(function)
    def checking(*args: Any, **keywords: Any) -> Any:
        check_keywords(function.__name__, keywords, known)
        with promotion.standard():
            return function(*args, **keywords)

    return cast(F, checking)


def any_array(name: str, value: Any) -> jax.Array:
    if hasattr(value, "dequantize"):
        raise TypeError(f"{name} is Quantized; call quantized_conv with x and w both Quantized, or {name}.dequantize()")
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array, but is a {type(value).__name__}") from None


def array(name: str, value: Any) -> jax.Array:
    """An array of real numbers. 4-bit integers, which JAX neither promotes nor multiplies, are widened."""
    if isinstance(value, bool):
        raise TypeError(f"{name} must be an array, but is {value}; to go without an optional one, pass None")
    result = any_array(name, value)
    if not is_supported(result.dtype):
        raise TypeError(
            f"{name} has dtype {result.dtype}; cast it to float16, bfloat16, float32, float64 or an integer"
        )
    return result.astype(jnp.int8) if is_integer(result.dtype) and jnp.iinfo(result.dtype).bits < 8 else result


def shaped(name: str, value: Any, shape: tuple[int, ...], meaning: str) -> jax.Array:
    """An array that must have exactly this shape."""
    result = array(name, value)
    if result.shape != shape:
        raise ValueError(f"{name} has shape {result.shape}, but must be {shape}: {meaning}")
    return result


def is_integer(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))


def is_supported(dtype: np.dtype) -> bool:
    return dtype in FLOAT_DTYPES or is_integer(dtype)


def dtype(name: str, value: DTypeLike) -> np.dtype:
    result = jax.dtypes.canonicalize_dtype(value) if value is float or value is int else dtype_or_none(value)
    if result is None or not is_supported(result):
        raise TypeError(f"{name} must be float16, bfloat16, float32, float64 or an integer dtype, but is {value!r}")
    if jax.dtypes.canonicalize_dtype(result) != result:
        raise ValueError(f"{name}={result.name} needs 64-bit mode; call jax.config.update('jax_enable_x64', True)")
    return result


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    if jax.export.is_symbolic_dim(value):
        return cast(int, value)
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be known when tracing; make it a static argument of jit")
    try:
        result = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} takes whole numbers, but got {value!r}") from None
    if minimum is not None and result < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {result}")
    return result


def per_axis(name: str, value: IntsLike, rank: int, minimum: int = 1) -> tuple[int, ...]:
    """An int, or one per spatial axis, as a tuple."""
    return tuple(integer(name, item, minimum) for item in _one_per_axis(name, value, rank))


def shape(name: str, value: Sequence[int], least_axes: int = 0) -> tuple[int, ...]:
    if getattr(value, "ndim", 0) > 1:
        raise TypeError(f"{name} must be a shape, but is an array {np.shape(value)}; it comes after the two arrays")
    if not _is_sequence(value):
        raise TypeError(f"{name} must be a whole array's shape, such as x.shape, but is {value!r}")
    if len(value) < least_axes:
        raise ValueError(f"{name} must be a whole array's shape, channels included, but is {tuple(value)}")
    return tuple(integer(name, n, minimum=0) for n in value)


def padding(
    value: PaddingLike, size: Sequence[int], reach: Sequence[int], stride: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    """A (low, high) pair for each spatial axis."""
    if isinstance(value, str):
        if value.lower() in ("reflect", "replicate", "circular"):
            raise ValueError(
                f"padding gives a width, not {value!r}; pass padding='SAME', padding_mode={value.lower()!r}"
            )
        check_name("padding", value.upper(), ("VALID", "SAME", "SAME_LOWER", "FULL", "CAUSAL"), {"same_upper": "SAME"})
        return tuple(_named_padding(value.upper(), *axis) for axis in zip(size, reach, stride))
    given: Any = value
    if len(size) == 1 and _is_sequence(given) and len(given) == 2 and not any(map(_is_sequence, given)):
        given = [given]  # In 1-D, two ints are the two ends of the one axis.
    pairs = [item if _is_sequence(item) else (item, item) for item in _one_per_axis("padding", given, len(size))]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding takes an int or a (low, high) pair for each axis, but is {value!r}")
    return tuple((integer("padding", low), integer("padding", high)) for low, high in pairs)


def block(value: LayoutLike) -> int | None:
    """How many channels a blocked layout keeps together; None for any other."""
    return BLOCKED_LAYOUTS.get(value) if isinstance(value, str) else None


def layout(value: LayoutLike, rank: int) -> Layout:
    """The layout, not a blocked one, of a convolution whose filter has `rank` spatial axes."""
    if value is None:
        return Layout.channels_last(rank)
    if isinstance(value, str):
        synonyms = dict.fromkeys(("channels_first", "ncl", "nct", "nch"), _CHANNELS_FIRST[rank - 1])
        synonyms |= dict.fromkeys(("channels_last", "nlc", "ntc", "nhc"), _CHANNELS_LAST[rank - 1])
        check_name("layout", value, (*_CHANNELS_FIRST, *_CHANNELS_LAST, *BLOCKED_LAYOUTS), synonyms)
        if value in BLOCKED_LAYOUTS:
            raise ValueError(f"layout={value!r} is for 2-D layers; pass layout={_CHANNELS_FIRST[rank - 1]!r}")
        names = _CHANNELS_FIRST if value in _CHANNELS_FIRST else _CHANNELS_LAST
        if value != names[rank - 1]:
            raise ValueError(
                f"layout={value!r} is {len(value) - 2}-D, but w is {rank}-D; pass layout={names[rank - 1]!r}"
            )
        return Layout.channels_first(rank) if value in _CHANNELS_FIRST else Layout.channels_last(rank)
    try:
        triple: Any = value if isinstance(value, lax.ConvDimensionNumbers) else tuple(value)
        axes = lax.conv_dimension_numbers((1,) * (rank + 2), (1,) * (rank + 2), triple)
    except (TypeError, ValueError):
        raise ValueError(
            f"layout={value!r} does not name the {rank + 2} axes of x, w and the output; "
            "write a triple such as ('NHWC', 'HWIO', 'NHWC'), with the same spatial letters in each"
        ) from None
    return Layout(*map(tuple, axes))


def precision(value: PrecisionLike) -> lax.Precision:
    """Resolves None from JAX's default now: by lowering time a `default_matmul_precision` block may have ended."""
    if value is None or value is precisions.ambient():
        return precisions.nearest(precisions.ambient())  # Any more would pass for a request under `autocast`.
    is_preset = isinstance(value, str) and value in lax.DotAlgorithmPreset.__members__
    if is_preset or isinstance(value, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return lax.Precision.HIGHEST  # These are for matrix products; stay on the safe side.
    try:
        return precisions.nearest(tuple(map(lax.Precision, value if _is_sequence(value) else [value])))  # type: ignore[arg-type]
    except ValueError:
        raise ValueError(
            f"precision must be 'default', 'high', 'highest' or a lax.Precision, but is {value!r}"
        ) from None


def _is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str)


def _one_per_axis(name: str, value: Any, rank: int) -> Sequence[Any]:
    if not _is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(
            f"{name}={value!r} has {len(value)} entries for a {rank}-D convolution; give an int, or one per axis"
        )
    return value


def _named_padding(name: str, size: int, reach: int, stride: int) -> tuple[int, int]:
    if name.startswith("SAME"):
        total = jax.core.max_dim(reach - 1 - (size - 1) % stride, 0)
        less, more = total // 2, total - total // 2
        return (less, more) if name == "SAME" else (more, less)
    return {"VALID": (0, 0), "FULL": (reach - 1, reach - 1), "CAUSAL": (reach - 1, 0)}[name]
