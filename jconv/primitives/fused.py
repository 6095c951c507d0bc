"""The fused primitives: a convolution with the work of `jconv.work` around it.

`fused_p` is the forward pass. Its derivative is one `fused_tangent_p`, whose transpose is one `fused_grads_p`. These
two take the raw `x`, so the activated input is never saved. Each means exactly its entry in `COMPOSITES`, on which its
other rules fall back.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad

from jconv.planning.options import Options
from jconv.primitives import dithered, excitation, foresight, sharding
from jconv.primitives.passes import COMPOSITES, convolve, jvp_of
from jconv.spec import ConvSpec
from jconv.squeezes import Squeezing
from jconv.work import BESIDE_X, PROLOGUE, RESULT_OF, SQUEEZE, Arrays, Work

Named = Mapping[str, Any]

FUSED = fused_p, fused_tangent_p, fused_grads_p = tuple(
    Primitive(f"jconv_{name}") for name in ("fused", "fused_tangent", "fused_grads")
)
_SAVED = ("x", "w", *PROLOGUE, *BESIDE_X)  # What the derivatives need, beside the gate.


def forward_work(
    spec: ConvSpec,
    input_activation: str | None = None,
    activation: str | None = None,
    squeeze_activation: str | None = None,
    moments: bool = False,
    gives_input: bool = False,
    pools: bool = False,
) -> Work:
    """Without its operands. It gives `y`, then `sum` and `squares`, `h` or `pooled`, as asked."""
    results = ("y", *("sum", "squares") * moments, *("h",) * gives_input)
    if pools:
        return Squeezing(spec, (), (*results, "pooled"), input_activation, activation, squeeze_activation)
    return Work(spec, (), results, input_activation, activation)


def convolve_fused(x: jax.Array, w: jax.Array, *, spec: ConvSpec, options: Options, **steps: Any) -> list[jax.Array]:
    """Binds the forward pass. `steps` are the other operands of `jconv.work`, and the settings of `forward_work`.

    The full arrays, but for `w`, are in `spec.compute_dtype`.
    """
    operands = {name: steps.pop(name, None) for name in (*_SAVED, "excitation", "bias", "gain", "residual", *SQUEEZE)}
    return list(_bind(fused_p, operands | {"x": x, "w": w}, forward_work(spec, **steps), options).values())


def fused_filter_grad(
    x: jax.Array,
    dy: jax.Array,
    *,
    spec: ConvSpec,
    out_dtype: Any,
    options: Options,
    input_activation: str | None = None,
    **vectors: jax.Array,
) -> jax.Array:
    """Binds the filter gradient of `convolve_fused`."""
    w = jnp.zeros(spec.w_shape, out_dtype)  # Only its type matters.
    operands = dict.fromkeys(_SAVED) | vectors | {"x": x, "w": w, "dy": dy}
    return _bind(fused_grads_p, operands, Work(spec, (), ("dw",), input_activation), options)["dw"]


def _bind(primitive: Primitive, operands: Named, work: Work, options: Options) -> dict[str, jax.Array]:
    given = {name: array for name, array in operands.items() if array is not None}
    arrays = sharding.varying_alike(*given.values())
    return dict(zip(work.results, primitive.bind(*arrays, work=work.replace(operands=tuple(given)), options=options)))


def _composition(*operands: jax.Array, work: Work, options: Options) -> list[jax.Array]:
    """The work's reference, around the primitives of its bare passes."""

    def bare(arrays: Arrays) -> Arrays:
        results = {}
        for name in work.passes:
            a, b = (arrays[operand] for operand in Work.of(work.spec, name).operands)
            like = arrays["w" if name == "filter_grad" else "x"]
            result = convolve(name, a, b, spec=work.spec, out_dtype=like.dtype, options=options)
            results[RESULT_OF[name]] = result if name == "forward" else sharding.sharded_like(result, jax.typeof(like))
        return results

    results = work.reference(dict(zip(work.operands, operands)), bare)
    return [results[name] for name in work.results]


def _tangent(*operands: jax.Array, work: Work, options: Options) -> list[jax.Array]:
    arrays, spec = dict(zip(work.operands, operands)), work.spec
    moving = [name for name in ("x", *PROLOGUE, *BESIDE_X) if f"d{name}" in arrays]
    prologue, point = work.around_h(arrays, moving)
    h, dh = jax.jvp(prologue, [point], [{name: arrays[f"d{name}"] for name in moving}])
    primals = {"h": arrays.get("h", h), "w": arrays["w"]}
    tangents = ({"h": dh} if moving else {}) | ({"w": arrays["dw"]} if "dw" in arrays else {})

    def layer(moved: Arrays) -> jax.Array:
        h, w = {**primals, **moved}.values()
        return convolve("forward", h, w, spec=spec, out_dtype=spec.compute_dtype, options=options)

    u, du = jax.jvp(layer, [{name: primals[name] for name in tangents}], [tangents])
    dz = du.astype(spec.sum_dtype)
    dz = dz * work.spread(arrays["gain"], "y") if "gain" in arrays else dz
    dz = dz + u.astype(dz.dtype) * work.spread(arrays["dgain"], "y") if "dgain" in arrays else dz
    dz = dz + (work.spread(arrays["dbias"], "y") if "dbias" in arrays else 0)
    d = {"dh": dh, "dy": work.times_slope(dz, arrays).astype(spec.compute_dtype)}
    d |= _tangents_of_moments(work, arrays["y"], d["dy"]) if "y" in arrays else {}
    return [d[name] for name in work.results]


@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=0)  # Or a loop would save `y` in float32.
def _tangents_of_moments(work: Work, y: jax.Array, dy: jax.Array) -> dict[str, jax.Array]:
    """Those of the two sums, and `dy` again. Transposed, this is `Work.dz`."""
    y, wide = (array.astype(work.spec.sum_dtype) for array in (y, dy))
    moments = {"dsum": work.channel_sums(wide), "dsquares": 2 * work.channel_sums(y * wide)}
    return moments | {"dy": dithered.narrowed(wide, dy.dtype)}


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, work: Work, options: Options) -> tuple[Any, Any]:
    if isinstance(work, Squeezing):
        return jvp_of(functools.partial(_squeezed_apart, work, options), primals, tangents)
    arrays = dict(zip(work.operands, primals))
    moving = {f"d{name}": t for name, t in zip(work.operands, tangents) if not isinstance(t, ad.Zero)}
    if "dinput_centre" in moving:
        shift = moving.pop("dinput_centre") * arrays.get("input_scale", 1)
        moving["dinput_bias"] = moving.get("dinput_bias", 0) - shift
    needs_u, is_excited = "dgain" in moving and not _folds_gain(work, moving), "excitation" in arrays
    kept = tuple(dict.fromkeys([*work.results, work.gate, *["u"] * needs_u, *["h"] * is_excited]))
    out = _bind(fused_p, arrays, work.replace(results=kept), options)
    d = (_tangents_from_h if is_excited else _tangents)(work, options, arrays, moving, out)
    if "h" in work.results and "dh" not in d:
        d["dh"] = jnp.zeros_like(out["h"])
    results = [out[name] for name in work.results]
    return results, [sharding.sharded_like(d[f"d{name}"], jax.typeof(out[name])) for name in work.results]


def _squeezed_apart(work: Squeezing, options: Options, *operands: jax.Array) -> list[jax.Array]:
    """Derivatives need the squeeze's slopes too, which a pass of its own sums."""
    arrays, layer = dict(zip(work.operands, operands)), work.layer
    own = [arrays[name] for name in layer.operands]
    (y,) = (fused_p.bind if layer.is_fused else _composition)(*own, work=layer, options=options)
    y, squeezed = dithered.forked(y)
    return [y if name == "y" else excitation.pooled(work, options, squeezed, arrays) for name in work.results]


def _tangents(work: Work, options: Options, arrays: Named, moving: dict[str, Any], out: Named) -> dict[str, Any]:
    """Of the results `out`, given those of the operands that are `moving`."""
    spec, gate = work.spec, {"gate": out[work.gate]} if work.activation else {}
    gain = {"gain": arrays["gain"]} if "gain" in arrays and _folds_gain(work, moving) else {}
    if gain and "bias" in arrays:
        factors = {"dbias": arrays["gain"], "dgain": arrays["bias"]}
        if terms := [moving[name] * factor for name, factor in factors.items() if name in moving]:
            moving = moving | {"dbias": functools.reduce(jnp.add, terms)}

    def tangent(activation: str | None, *moments: str, **known: jax.Array) -> dict[str, jax.Array]:
        results = ("dy", *moments, *["dh"] * ("h" in out))
        saved = [name for name in _SAVED if name != "input_residual" or not work.slope_shows_in_h]
        operands = {name: arrays.get(name) for name in saved} | {"h": out.get("h")} | gain | known | moving
        return _bind(fused_tangent_p, operands, work.replace(results=results, activation=activation), options)

    is_scaled_after = "gain" in arrays and not gain
    if is_scaled_after or "dresidual" in moving or "z" in work.results:
        # Then `dz` is wanted in memory, and XLA makes it in whichever fusion makes `dy`.
        dresidual = moving.pop("dresidual", None)
        dgain = moving.pop("dgain", None) if is_scaled_after else None
        d = tangent(None) if moving else {}
        terms = [d["dy"]] if d else []
        if is_scaled_after:
            d["du"] = d.get("dy", jnp.zeros_like(out["y"]))
            pairs = [(term, arrays["gain"]) for term in terms] + ([] if dgain is None else [(out["u"], dgain)])
            terms = [(a.astype(spec.sum_dtype) * work.spread(by, "y")).astype(a.dtype) for a, by in pairs]
        d["dz"] = functools.reduce(jnp.add, [dresidual] * (dresidual is not None) + terms)
        d["dy"] = work.times_slope(d["dz"].astype(spec.sum_dtype), gate).astype(spec.compute_dtype)
    elif "sum" in work.results and _corrects_in_kernel(work, moving):
        d = tangent(None, "dsum", "dsquares", y=out["y"])
    else:
        d = tangent(work.activation, **gate)
    return d | _tangents_of_moments(work, out["y"], d["dy"]) if "sum" in work.results and "dsum" not in d else d


def _tangents_from_h(work: Work, options: Options, arrays: Named, moving: Named, out: Named) -> dict[str, Any]:
    """After an excitation, whose gradient sums over each image. No product's kernel does, so `h` is saved."""
    before = "x", *PROLOGUE, "excitation"
    without = lambda named, names: {name: named[name] for name in named if name not in names}
    of_h = {name: moving[f"d{name}"] for name in before if f"d{name}" in moving}
    dh = excitation.tangent_of_h(work, options, arrays, of_h) if of_h else None
    arrays, out = {"x": out["h"]} | without(arrays, before), without(out, ["h"])
    moving = ({"dx": dh} if of_h else {}) | without(moving, [f"d{name}" for name in before])
    layer = Work(work.spec, tuple(arrays), tuple(name for name in work.results if name != "h"), None, work.activation)
    return _tangents(layer, options, arrays, moving, out) | ({"dh": dh} if of_h else {})


def _folds_gain(work: Work, moving: Named) -> bool:
    """Whether the gain's gradient comes from the filter's, which spares writing and reading `u`."""
    return work.spec.is_plain_product and "dw" in moving and "u" not in work.results


def _corrects_in_kernel(work: Work, moving: Named) -> bool:
    """Whether the moments' gradients join `dy` in the kernel. Each tile of a wider `x` would redo that."""
    spec = work.spec
    return spec.is_dense and spec.out_channels >= spec.in_channels and not work.activation and "dbias" not in moving


def _tangent_transpose(cotangents: Sequence[Any], *operands: Any, work: Work, options: Options) -> list[Any]:
    given = {name: ct for name, ct in zip(work.results, cotangents) if not isinstance(ct, ad.Zero)}
    if not given:
        return [None] * len(operands)
    arrays = dict(zip(work.operands, operands))
    wanted = tuple(name for name, array in arrays.items() if ad.is_undefined_primal(array))
    if not all(name.startswith("d") for name in wanted):
        return _composite_transpose(fused_tangent_p, cotangents, *operands, work=work, options=options)
    needed = {"dy", *given, *["dsum", "dsquares", "y"] * bool(given.keys() & {"dsum", "dsquares"})}
    known = {name: a for name, a in arrays.items() if not name.startswith("d") and (name != "y" or name in needed)}
    known |= {name: ad.instantiate_zeros(ct) for name, ct in zip(work.results, cotangents) if name in needed}
    bind = _grads_with_a_gain if "gain" in known else functools.partial(_bind, fused_grads_p)
    grads = bind(known, work.replace(results=wanted), options)
    return [sharding.sharded_like(grads[n], a.aval.to_ct_aval()) if n in grads else None for n, a in arrays.items()]


def _grads_with_a_gain(known: Named, work: Work, options: Options) -> dict[str, jax.Array]:
    """The gradient by `w * gain` gives both of theirs."""
    w, outputs = known["w"].astype(work.spec.sum_dtype), work.spec.layout.w[0]
    results = tuple(dict.fromkeys("dw" if name == "dgain" else name for name in work.results))
    grads = _bind(fused_grads_p, {**known, "w": w}, work.replace(results=results), options)
    if "dw" not in grads:
        return grads
    others = [axis for axis in range(w.ndim) if axis != outputs]
    dw = grads["dw"] * jnp.expand_dims(known["gain"], others)
    return grads | {"dw": dw.astype(known["w"].dtype), "dgain": (grads["dw"] * w).sum(others)}


def _composite_transpose(primitive: Primitive, cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    """The transpose of a linear function is its vjp, at any point."""
    unknown = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]

    def composition(*values: jax.Array) -> Any:
        given = dict(zip(unknown, values))
        return COMPOSITES[primitive](*(given.get(i, operand) for i, operand in enumerate(operands)), **params)

    _, pull_back = jax.vjp(composition, *(ad.zeros_like_aval(operands[i].aval) for i in unknown))
    grads = dict(zip(unknown, pull_back([ad.instantiate_zeros(cotangent) for cotangent in cotangents])))
    return [grads.get(i) for i in range(len(operands))]


def _drop_unused_results(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn]:
    """XLA cannot remove part of a kernel, so gradients, moments and arrays that nothing reads are removed here."""
    work = eqn.params["work"]
    wanted = {"y", *itertools.compress(work.results, used)}
    wanted |= {"sum", "squares"} if wanted & {"sum", "squares"} else set()
    kept = {name: var for name, var in zip(work.results, eqn.outvars) if name in wanted}
    params = dict(eqn.params, work=work.replace(results=tuple(kept)))
    return [True] * len(eqn.invars), eqn.replace(outvars=list(kept.values()), params=params)


def _types(primitive: Primitive, *avals: ShapedArray, work: Work, options: Options) -> list[Any]:
    """Those of its composite. Tracing that is a seventh of a restart, and is needed only to follow a mesh."""
    if not jax.sharding.get_abstract_mesh().empty or not all(aval.sharding.mesh.empty for aval in avals):
        return jax.make_jaxpr(functools.partial(COMPOSITES[primitive], work=work, options=options))(*avals).out_avals
    moved = {f"d{name}": aval.dtype for name, aval in zip(work.operands, avals) if primitive is fused_grads_p}
    return [ShapedArray(work.shape(name), moved.get(name, work.dtype(name))) for name in work.results]


COMPOSITES.update({fused_p: _composition, fused_tangent_p: _tangent, fused_grads_p: _composition})
for _primitive in FUSED:
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(functools.partial(_types, _primitive))
    ad.primitive_transposes[_primitive] = functools.partial(_composite_transpose, _primitive)
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_tangent_p] = _tangent_transpose
foresight.PRUNING.update(dict.fromkeys((fused_p, fused_grads_p), _drop_unused_results))
