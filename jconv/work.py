"""The unit that is planned: named results from named operands. A bare pass is the simplest, and this the fullest:

    h = input_activation((x - input_centre) * input_scale + input_bias + input_residual) * input_factor * excitation
    u = conv(h, w) + bias
    z = u * gain + residual
    y = activation(z)

Arrays go by those names. `sum` and `squares` are the sums of `y` and of its square in each channel, `gate` is what the
activation's slope is read from, and a name with a `d` in front is a tangent or a gradient. `input_centre` comes
only with `input_bias`, whose derivative serves for both. Gradients that take `y`, `dsum` and `dsquares` add the
moments' share to `dy`, which is a batch norm's correction. Those that take `h` need not make it again, and if
the activation's slope shows in it, they take no `input_residual`. Those of a plain product may take `gain`, and
then give `dw` and `dbias` as the gradients by `w * gain` and `bias * gain`; a kernel folds that gain into its filter
and a `row_scale`. `excitation` has a number for each image and channel. It comes only in a forward pass, and never with
a second array of the shape of `x`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from jconv import activations, dither, formulas
from jconv.layout import Layout, Role
from jconv.rounding import round_operand
from jconv.spec import ConvSpec, Pass

Arrays = Mapping[str, jax.Array]

PROLOGUE = ("input_centre", "input_scale", "input_bias")
BESIDE_X = ("input_residual", "input_factor")
BEFORE = (*PROLOGUE, *BESIDE_X, "excitation")
"""The prologue's operands: those with one number for each channel, those shaped like `x`, and all."""

SQUEEZE = ("squeeze_centre", "squeeze_scale", "squeeze_bias")
"""Those of `squeezes.Squeezing`, which also gives `pooled`."""

BY_IMAGE: dict[str, Role] = {"excitation": "x", "pooled": "y"}
"""The arrays with one number for each image and channel. They are in `spec.sum_dtype`."""

ROLE_OF: dict[str, Role] = {"w": "w", "dw": "w", **BY_IMAGE}
ROLE_OF |= {d + name: "x" for name in ("x", "h", *BESIDE_X) for d in ("", "d")}
ROLE_OF |= dict.fromkeys(("y", "dy", "z", "u", "gate", "residual"), "y")
"""The full arrays, each with the shape of one of the convolution's three, or for those `BY_IMAGE` its axes."""

CHANNELS_OF: dict[str, Role] = dict.fromkeys((*PROLOGUE, "dinput_scale", "dinput_bias", "row_scale"), "x")
CHANNELS_OF |= dict.fromkeys(("bias", "dbias", "gain", "sum", "squares", "dsum", "dsquares", *SQUEEZE), "y")
"""The arrays with one number for each channel, of `x` or of `y`. They are in `spec.sum_dtype`."""

DENSE_ONLY = frozenset([*BESIDE_X, "excitation", "h", "dh", "gain", "dsum"])
"""What no depthwise kernel reads or writes."""

RESULT_OF: dict[Pass, str] = {"forward": "y", "input_grad": "dx", "filter_grad": "dw"}
_OPERANDS = {("y",): ("x", "w"), ("dx",): ("dy", "w"), ("dw",): ("x", "dy"), ("dx", "dw"): ("x", "w", "dy"), (): ()}


def gradients_among(names: Collection[str]) -> tuple[Pass, ...]:
    """The passes that these derivatives go through."""
    by_input = any(f"d{name}" in names for name in ("x", *PROLOGUE, *BESIDE_X))
    return ("input_grad",) * by_input + ("filter_grad",) * ("dw" in names)  # type: ignore[return-value]


@dataclasses.dataclass(frozen=True, repr=False)
class Work:
    """An activation is a name in `activations.NAMED`, or a `formulas.Formula`."""

    spec: ConvSpec
    operands: tuple[str, ...]
    results: tuple[str, ...]
    input_activation: str | None = None
    activation: str | None = None

    @classmethod
    def of(cls, spec: ConvSpec, *passes: Pass) -> Work:
        """One bare pass, or both gradients."""
        results = tuple(RESULT_OF[name] for name in passes)
        return cls(spec, _OPERANDS[results], results)

    def replace(self, **changes: Any) -> Work:
        return dataclasses.replace(self, **changes)

    @property
    def passes(self) -> tuple[Pass, ...]:
        return ("forward",) if "y" in self.results else gradients_among(self.results)

    @property
    def bare(self) -> Work:
        """Its passes, without the steps around them."""
        return Work.of(self.spec, *self.passes)

    @property
    def is_fused(self) -> bool:
        return self != self.bare

    @property
    def has_prologue(self) -> bool:
        return self.input_activation is not None or any(name in self.operands for name in (*BEFORE, "h"))

    @property
    def gate(self) -> str:
        """The result that serves as `gate`. A ReLU's slope shows in its output, which saves storing `z`."""
        return "y" if self.activation in (None, "relu", "relu6") else "z"

    @property
    def slope_shows_in_h(self) -> bool:
        """Not that of `relu6`, since what lies just below 6 is rounded to it."""
        is_kept = "h" in self.operands or "h" in self.results
        return is_kept and self.input_activation in (None, "relu") and "input_factor" not in self.operands

    @property
    def steps(self) -> list[str]:
        """What is computed, in a user's words."""
        given = lambda *names: [name for name in names if name in self.operands or f"d{name}" in self.results]
        before = [*given("input_scale", "input_bias", "input_residual"), *formulas.labels(self.input_activation)]
        before += given("input_factor", "excitation")
        after = [*given("bias", "gain", "residual"), *formulas.labels(self.activation)]
        after += ["moments"] * ("sum" in self.results or "dsum" in self.operands)
        return [*before, "conv", *after]

    @property
    def fused_steps(self) -> tuple[str, ...]:
        return tuple(self.steps) if self.is_fused else ()

    @property
    def description(self) -> dict[str, Any]:
        """Its part of the key of a tuning cache's entry."""
        fusion = dataclasses.asdict(self)
        convolution = fusion.pop("spec") | {"precision": self.spec.precision.name}
        return {"convolution": convolution} | ({"fusion": fusion} if self.is_fused else {})

    def role(self, name: str) -> Role:
        """A vector is whole on each device, as the filter is."""
        return ROLE_OF.get(name, "w")

    def dtype(self, name: str) -> np.dtype:
        """That in which it takes an operand."""
        return self.spec.sum_dtype if name in CHANNELS_OF or name in BY_IMAGE else self.spec.compute_dtype

    def shape(self, name: str) -> tuple[int, ...]:
        if role := BY_IMAGE.get(name):
            images, channels, *size = self.spec.layout.pick(role, self.spec.shape(role))
            return self.spec.layout.place(role, (images, channels, *(1 for _ in size)))
        if name in ROLE_OF:
            return self.spec.shape(ROLE_OF[name])
        return (self.spec.in_channels if CHANNELS_OF[name] == "x" else self.spec.out_channels,)

    def reference(self, arrays: Arrays, convolve: Callable[[Arrays], Arrays]) -> Arrays:
        """The work's meaning: its steps in lax, around `convolve`, which computes `bare`."""
        if not self.is_fused:
            return convolve(arrays)
        results = self._forward(arrays, convolve) if "y" in self.results else self._gradients(arrays, convolve)
        return {name: results[name] for name in self.results}

    def prologue(self, arrays: Arrays) -> jax.Array:
        """The convolution's input."""
        if not self.has_prologue:
            return arrays["x"]
        h = activations.resolve("input_activation", self.input_activation)(self._affine(arrays))
        for name in filter(arrays.__contains__, ("input_factor", "excitation")):
            h *= arrays[name].astype(h.dtype)
        return h.astype(self.spec.compute_dtype)

    def around_h(self, arrays: Arrays, moving: Collection[str]) -> tuple[Callable[[Arrays], jax.Array], Arrays]:
        """A function with the prologue's first derivatives by some of its operands, and the point to take them at."""
        point = {name: arrays.get(name, arrays["x"]) for name in moving}  # It is linear in a residual that is absent.
        if not self.slope_shows_in_h:
            return lambda moved: self.prologue({**arrays, **moved}), point
        activation, h = activations.resolve("input_activation", self.input_activation), arrays["h"]
        times_slope = lambda value: jax.jvp(activation, [h.astype(value.dtype)], [value])[1].astype(h.dtype)
        return lambda moved: times_slope(self._affine({**arrays, **moved})), point

    def dz(self, arrays: Arrays) -> jax.Array:
        """The gradient by `z`, in `spec.sum_dtype`."""
        dy = arrays["dy"].astype(self.spec.sum_dtype)
        if "dsum" in arrays:
            y = arrays["y"].astype(dy.dtype)
            dy = dither.applied(dy, self.spec.layout.y[1], self.spec.compute_dtype)
            dy += self.spread(arrays["dsum"], "y") + y * self.spread(2 * arrays["dsquares"], "y")
        return self.times_slope(dy, arrays)

    def times_slope(self, value: jax.Array, arrays: Arrays) -> jax.Array:
        """`value` times the slope of the activation."""
        if self.activation is None:
            return value
        activation = activations.resolve("activation", self.activation)
        return jax.jvp(activation, [arrays["gate"].astype(value.dtype)], [value])[1]

    def spread(self, vector: jax.Array, role: Role) -> jax.Array:
        """One number for each channel, shaped to broadcast against `x` or `y`."""
        return vector.reshape(self.spec.layout.place(role, (1, -1, *(1,) * self.spec.rank)))

    def channel_sums(self, y: jax.Array) -> jax.Array:
        return y.sum([axis for axis in range(y.ndim) if axis != self.spec.layout.y[1]])

    def _affine(self, arrays: Arrays) -> jax.Array:
        x = arrays["x"].astype(self.spec.sum_dtype)
        x = x - self.spread(arrays["input_centre"], "x") if "input_centre" in arrays else x
        x = x * self.spread(arrays["input_scale"], "x") if "input_scale" in arrays else x
        x = x + self.spread(arrays["input_bias"], "x") if "input_bias" in arrays else x
        return x + arrays["input_residual"].astype(x.dtype) if "input_residual" in arrays else x

    def _forward(self, arrays: Arrays, convolve: Callable[[Arrays], Arrays]) -> Arrays:
        wide, narrow = self.spec.sum_dtype, self.spec.compute_dtype
        h = self.prologue(arrays)
        bare = convolve({"x": h, "w": arrays["w"]})["y"]
        u = bare.astype(wide) + self.spread(arrays["bias"], "y") if "bias" in arrays else bare.astype(wide)
        z = u * self.spread(arrays["gain"], "y") if "gain" in arrays else u
        z = z + arrays["residual"].astype(wide) if "residual" in arrays else z
        results = {"h": h, "y": activations.resolve("activation", self.activation)(z).astype(narrow)}
        results |= {name: array.astype(narrow) for name, array in (("z", z), ("u", u)) if name in self.results}
        if "sum" in self.results:
            y = results["y"]
            if self.spec.is_plain_product:
                # XLA merges two reductions only if they read the same array, and gives each its own view of a product.
                y = jax.lax.optimization_barrier(y)
            elif bare.dtype != narrow or self.steps[-2] != "conv":  # XLA would sum the values before their rounding.
                y = round_operand(y, narrow, wide)
            y = y.astype(wide)
            results |= {"sum": self.channel_sums(y), "squares": self.channel_sums(y * y)}
        return results

    def _gradients(self, arrays: Arrays, convolve: Callable[[Arrays], Arrays]) -> Arrays:
        dz = self.dz(arrays)
        dy, xs = dz.astype(self.spec.compute_dtype), [arrays["x"]] * 2
        du = (dz * self.spread(arrays["gain"], "y")).astype(dy.dtype) if "gain" in arrays else None
        if self.spec.is_dense and (self.has_prologue or self.gate == "z"):
            # Or XLA would write what several passes share, such as `h`, its slope, or a dear `dz` in float32.
            dy, du, xs = jax.lax.optimization_barrier((dy, du, xs))
            dz = dy.astype(dz.dtype)
        wanted = [[name for name in names if f"d{name}" in self.results] for names in (PROLOGUE, ("x", *BESIDE_X))]
        (h, by_vectors), (_, by_arrays) = (jax.vjp(*self.around_h({**arrays, "x": x}, n)) for x, n in zip(xs, wanted))
        h = arrays.get("h", h)
        results = dict(convolve({"x": h, "w": arrays["w"], "dy": dy if du is None else du}))
        if du is not None and "dw" in results:
            results["dw"] = self._summed_over_rows(h, dy, like=arrays["w"])
        if any(wanted):
            dh = results["dx"] + arrays["dh"] if "dh" in arrays else results["dx"]
            results |= {f"d{name}": grad for name, grad in {**by_vectors(dh)[0], **by_arrays(dh)[0]}.items()}
        return results | ({"dbias": self.channel_sums(dz)} if "dbias" in self.results else {})

    def _summed_over_rows(self, h: jax.Array, dy: jax.Array, like: jax.Array) -> jax.Array:
        """A plain product's filter gradient. Without its gain it may not fit the half to which cuDNN would round it."""
        spec, rows = self.spec, tuple(range(self.spec.rank + 1))
        sharding = jax.typeof(like).sharding
        whole = sharding.update(spec=jax.P()) if sharding.mesh.explicit_axes else None
        last = Layout.channels_last(spec.rank)
        h, dy = spec.layout.convert("x", h, last), spec.layout.convert("y", dy, last)
        dw = jax.lax.dot_general(h, dy, ((rows, rows), ((), ())), spec.precision, spec.sum_dtype, out_sharding=whole)
        dw = last.convert("w", jax.lax.broadcast_to_rank(dw, like.ndim), spec.layout)
        return jax.reshard(dw, sharding) if whole else dw

    def __repr__(self) -> str:
        return f"Work({' '.join(self.operands)} -> {' '.join(self.results)}: {', '.join(self.steps)}; {self.spec})"
