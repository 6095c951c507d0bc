"""The fused primitives: a depthwise convolution with the work of `jconv.work` around it.

`fused_p` is the forward pass. Its derivative is one `fused_tangent_p`, whose transpose is one `fused_grads_p`. These
two take the raw `x`, so the activated input is never saved. Each means exactly its entry in `COMPOSITES`, on which its
other rules fall back, and so does its lowering where no kernel applies.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad

from jconv import activations, compat
from jconv.layout import Role
from jconv.planning.options import Options
from jconv.primitives import sharding
from jconv.primitives.passes import COMPOSITES, convolve
from jconv.spec import ConvSpec
from jconv.work import Fusion

Named = Mapping[str, Any]

FUSED = fused_p, fused_tangent_p, fused_grads_p = tuple(
    Primitive(f"jconv_{name}") for name in ("fused", "fused_tangent", "fused_grads")
)
_SAVED = ("x", "w", "input_scale", "input_bias")  # What the derivatives need, beside the gate.


def convolve_fused(
    x: jax.Array,
    w: jax.Array,
    *,
    spec: ConvSpec,
    options: Options,
    input_scale: jax.Array | None = None,
    input_bias: jax.Array | None = None,
    input_activation: str | None = None,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
    activation: str | None = None,
    moments: bool = False,
) -> list[jax.Array]:
    """Binds the forward pass. Returns `[y]`, or with `moments` `[y, sum, squares]`.

    `x`, `residual` and `y` are in `spec.compute_dtype`, and what has a value for each channel in `spec.sum_dtype`.
    """
    operands = dict(x=x, w=w, input_scale=input_scale, input_bias=input_bias, bias=bias, residual=residual)
    fusion = Fusion((), ("y", "sum", "squares") if moments else ("y",), input_activation, activation)
    return list(_bind(fused_p, operands, fusion, spec=spec, options=options).values())


def fused_filter_grad(
    x: jax.Array,
    dy: jax.Array,
    *,
    spec: ConvSpec,
    out_dtype: Any,
    options: Options,
    input_scale: jax.Array | None = None,
    input_bias: jax.Array | None = None,
    input_activation: str | None = None,
) -> jax.Array:
    """Binds the filter gradient of `convolve_fused`."""
    w = jnp.zeros(spec.w_shape, out_dtype)  # Only its type matters.
    operands = dict(x=x, w=w, input_scale=input_scale, input_bias=input_bias, dy=dy)
    return _bind(fused_grads_p, operands, Fusion((), ("dw",), input_activation), spec=spec, options=options)["dw"]


def _bind(primitive: Primitive, operands: Named, fusion: Fusion, **params: Any) -> dict[str, jax.Array]:
    given = {name: array for name, array in operands.items() if array is not None}
    arrays = sharding.varying_alike(*given.values())
    return dict(zip(fusion.results, primitive.bind(*arrays, fusion=fusion.replace(operands=tuple(given)), **params)))


def _before_activation(arrays: Named, fusion: Fusion, spec: ConvSpec, options: Options) -> jax.Array:
    def term(name: str, role: Role) -> jax.Array:
        return arrays[name].reshape(spec.layout.place(role, (1, -1, *(1,) * spec.rank)))

    x = arrays["x"]
    if fusion.has_prologue:
        x = x.astype(spec.sum_dtype)
        x = x * term("input_scale", "x") if "input_scale" in arrays else x
        x = x + term("input_bias", "x") if "input_bias" in arrays else x
        x = activations.resolve("input_activation", fusion.input_activation)(x).astype(spec.compute_dtype)
    z = convolve("forward", x, arrays["w"], spec=spec, out_dtype=spec.compute_dtype, options=options)
    z = z.astype(spec.sum_dtype)
    z = z + term("bias", "y") if "bias" in arrays else z
    return z + arrays["residual"].astype(z.dtype) if "residual" in arrays else z


def _through_activation(value: jax.Array, arrays: Named, fusion: Fusion) -> jax.Array:
    """`value` times the activation's slope."""
    if fusion.activation is None:
        return value
    return jax.jvp(activations.NAMED[fusion.activation], [arrays["gate"].astype(value.dtype)], [value])[1]


def _as_function_of(names: Sequence[str], arrays: Named, *params: Any) -> tuple[Callable[..., jax.Array], list[Any]]:
    """`z` as a function of the named operands, and their values. No derivative depends on the bias, so it is zero."""
    primals = [arrays[name] if name != "bias" else _zero_bias(arrays["x"], params[1]) for name in names]
    return lambda *values: _before_activation({**arrays, **dict(zip(names, values))}, *params), primals


def _zero_bias(x: jax.Array, spec: ConvSpec) -> jax.Array:
    return sharding.varying_alike(jnp.zeros(spec.out_channels, spec.sum_dtype), x)[0]


def _channel_sums(y: jax.Array, spec: ConvSpec) -> jax.Array:
    return y.sum([axis for axis in range(y.ndim) if axis != spec.layout.y[1]])


def _forward(*operands: jax.Array, fusion: Fusion, spec: ConvSpec, options: Options) -> list[jax.Array]:
    z = _before_activation(dict(zip(fusion.operands, operands)), fusion, spec, options)
    y = activations.resolve("activation", fusion.activation)(z).astype(spec.compute_dtype)
    results = {"y": y} | ({"z": z.astype(y.dtype)} if "z" in fusion.results else {})
    if "sum" in fusion.results:
        wide = y.astype(spec.sum_dtype)
        results |= {"sum": _channel_sums(wide, spec), "squares": _channel_sums(wide * wide, spec)}
    return [results[name] for name in fusion.results]


def _tangent(*operands: jax.Array, fusion: Fusion, spec: ConvSpec, options: Options) -> list[jax.Array]:
    arrays = dict(zip(fusion.operands, operands))
    moving = [name[1:] for name in fusion.operands if name.startswith("d")]
    z, primals = _as_function_of(moving, arrays, fusion, spec, options)
    _, dz = jax.jvp(z, primals, [arrays[f"d{name}"] for name in moving])
    return [_through_activation(dz, arrays, fusion).astype(spec.compute_dtype)]


def _grads(*operands: jax.Array, fusion: Fusion, spec: ConvSpec, options: Options) -> list[jax.Array]:
    arrays = dict(zip(fusion.operands, operands))
    z, primals = _as_function_of([name[1:] for name in fusion.results], arrays, fusion, spec, options)
    out, pull_back = jax.vjp(z, *primals)
    dz = _through_activation(arrays["dy"].astype(spec.sum_dtype), arrays, fusion)
    return list(pull_back(sharding.sharded_like(dz, jax.typeof(out))))


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, fusion: Fusion, **params: Any) -> tuple[Any, Any]:
    spec, arrays = params["spec"], dict(zip(fusion.operands, primals))
    moving = {f"d{name}": t for name, t in zip(fusion.operands, tangents) if not isinstance(t, ad.Zero)}
    out = _bind(fused_p, arrays, fusion.replace(results=tuple(dict.fromkeys([*fusion.results, fusion.gate]))), **params)
    saved, gate = {name: arrays.get(name) for name in _SAVED}, {"gate": out[fusion.gate]}
    linear = fusion.replace(results=("dy",))
    if "dresidual" in moving or "z" in fusion.results:
        # Then `dz` is wanted in memory, and XLA makes it in whichever fusion makes `dy`.
        terms = [moving.pop("dresidual")] if "dresidual" in moving else []
        if moving:
            terms += _bind(fused_tangent_p, saved | moving, linear.replace(activation=None), **params).values()
        dz = sum(terms[1:], terms[0])
        d = {"z": dz, "y": _through_activation(dz.astype(spec.sum_dtype), gate, fusion).astype(dz.dtype)}
    else:
        d = {"y": _bind(fused_tangent_p, saved | (gate if fusion.activation else {}) | moving, linear, **params)["dy"]}
    if "sum" in fusion.results:
        y, dy = (array.astype(spec.sum_dtype) for array in (out["y"], d["y"]))
        d |= {"sum": _channel_sums(dy, spec), "squares": 2 * _channel_sums(y * dy, spec)}
    results = [out[name] for name in fusion.results]
    return results, [sharding.sharded_like(d[name], jax.typeof(out[name])) for name in fusion.results]


def _tangent_transpose(cotangents: Sequence[Any], *operands: Any, fusion: Fusion, **params: Any) -> list[Any]:
    (dy,), arrays = cotangents, dict(zip(fusion.operands, operands))
    if isinstance(dy, ad.Zero):
        return [None] * len(operands)
    wanted = tuple(name for name, array in arrays.items() if ad.is_undefined_primal(array))
    if not all(name.startswith("d") for name in wanted):
        return _composite_transpose(fused_tangent_p, cotangents, *operands, fusion=fusion, **params)
    known = {name: array for name, array in arrays.items() if not name.startswith("d")}
    grads = _bind(fused_grads_p, known | {"dy": dy}, fusion.replace(results=wanted), **params)
    return [sharding.sharded_like(grads[n], a.aval.to_ct_aval()) if n in grads else None for n, a in arrays.items()]


def _composite_transpose(primitive: Primitive, cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    """The transpose of a linear function is its vjp, at any point."""
    unknown = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]

    def composition(*values: jax.Array) -> Any:
        given = dict(zip(unknown, values))
        return COMPOSITES[primitive](*(given.get(i, operand) for i, operand in enumerate(operands)), **params)

    _, pull_back = jax.vjp(composition, *(ad.zeros_like_aval(operands[i].aval) for i in unknown))
    grads = dict(zip(unknown, pull_back([ad.instantiate_zeros(cotangent) for cotangent in cotangents])))
    return [grads.get(i) for i in range(len(operands))]


def _drop_unused_results(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """XLA cannot remove part of a kernel, so gradients, moments and a `z` that nothing reads are removed here."""
    if not any(used):
        return [False] * len(eqn.invars), None
    fusion = eqn.params["fusion"]
    wanted = {"y", *itertools.compress(fusion.results, used)}
    wanted |= {"sum", "squares"} if wanted & {"sum", "squares"} else set()
    kept = {name: var for name, var in zip(fusion.results, eqn.outvars) if name in wanted}
    params = dict(eqn.params, fusion=fusion.replace(results=tuple(kept)))
    return [True] * len(eqn.invars), eqn.replace(outvars=list(kept.values()), params=params)


def _types(primitive: Primitive, *avals: ShapedArray, **params: Any) -> list[Any]:
    return jax.make_jaxpr(functools.partial(COMPOSITES[primitive], **params))(*avals).out_avals


COMPOSITES.update({fused_p: _forward, fused_tangent_p: _tangent, fused_grads_p: _grads})
for _primitive in FUSED:
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(functools.partial(_types, _primitive))
    ad.primitive_transposes[_primitive] = functools.partial(_composite_transpose, _primitive)
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_tangent_p] = _tangent_transpose
compat.register_dce(fused_p, _drop_unused_results)
compat.register_dce(fused_grads_p, _drop_unused_results)
