"""Seeded random programs, on which `rewriters` tries each rewriter.

A program is a few of `BLOCKS` in a row, some inside control flow. Every axis has the same size, so that a pattern which
takes one axis for another gives a wrong result instead of a shape error. A new pattern adds one block, which should
draw its near misses too.
"""

import contextlib
import dataclasses
import functools
import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.algorithms import Device
from jconv.transforms.fusion import card, concatenation, layer, norm
from tests.transforms.programs import WRAPPERS

N = 4
SHAPE = (N,) * 4

_ACTIVATIONS = (jax.nn.relu, jax.nn.relu6, jax.nn.silu, jax.nn.gelu, jax.nn.hard_swish, jax.nn.sigmoid)
_NOT_QUITE_ACTIVATIONS = (lambda h: jnp.maximum(h, 0), lambda h: h * jax.nn.sigmoid(2 * h), lambda h: h)
_ARITHMETIC = (jnp.add, jnp.subtract, jnp.multiply, jnp.divide, lambda h, term: term - h)
_CONTROL_FLOW = ("jit", "scan", "cond", "checkpoint", "shard_map", "custom_jvp", "custom_vjp")


class Draw:
    """The choices of one block, and its pieces. Its channels lie along `axis`."""

    def __init__(self, seed, weights):
        self._rng, self.weights = random.Random(seed), weights
        self.axis = self.pick(3, 3, 1)
        self.others = tuple(i for i in range(4) if i != self.axis)

    def pick(self, *choices):
        return self._rng.choice(choices)

    def along(self, vector, axis=None):
        return vector.reshape([N if i == (self.axis if axis is None else axis) else 1 for i in range(4)])

    def vector(self, like, axis=None):
        return self.along(self.weights["vectors"][self.pick(*range(N))], axis).astype(like.dtype)

    def term(self, like):
        """One number for each channel, in one of its spellings."""
        vector = self.vector(like)
        return self.pick(vector, vector, jnp.broadcast_to(vector, SHAPE), vector.ravel()[0], 1.5)

    def affine(self, h):
        for _ in range(self.pick(1, 2, 3)):
            h = self.pick(*_ARITHMETIC)(h, self.term(h))
        return h

    def activation(self, h):
        return self.pick(*_ACTIVATIONS, *_NOT_QUITE_ACTIVATIONS)(h)

    def conv(self, h, w):
        layout = "NHWC" if self.axis == 3 else "NCHW"
        numbers, dilation = (layout, "HWIO", layout), (self.pick(1, 1, 2),) * 2
        return lax.conv_general_dilated(h, w.astype(h.dtype), (1, 1), "SAME", None, dilation, numbers, N // w.shape[2])

    def depthwise(self, h):
        return self.conv(h, self.weights["depthwise"])

    def pointwise(self, h):
        return self.conv(h, self.weights["dense"][:1, :1])

    def copy(self, h):
        """A layer that rounds nothing, and so hides no digits that a rewrite loses."""
        return self.conv(h, jnp.ones((1, 1, 1, N)))

    def product(self, h):
        return jnp.moveaxis(jnp.moveaxis(h, self.axis, 3) @ self.weights["dense"][0, 0].astype(h.dtype), 3, self.axis)

    def dense(self, h):
        """A matrix product in any spelling, which may sum or write another axis than that of the channels."""
        w, rows = self.weights["dense"][1, self.pick(0, 1, 2)].astype(h.dtype), "abcd"
        summed, written = (self.pick(self.axis, self.axis, self.axis, *range(4)) for _ in range(2))
        out = [*rows.replace(rows[summed], "")]
        out.insert(written, "o")
        of_w, out = self.pick(f"{rows[summed]}o", f"o{rows[summed]}"), "".join(out)
        left, right = (f"{of_w},{rows}->{out}", w, h), (f"{rows},{of_w}->{out}", h, w)
        return self.pick(lambda: jnp.einsum(*left), lambda: jnp.einsum(*right), lambda: self.pointwise(h))()

    def layer(self, h):
        return self.pick(self.depthwise, lambda h: self.conv(h, self.weights["dense"]), self.pointwise, self.product)(h)

    def standardise(self, h):
        """With the statistics that the program's input was drawn from."""
        mean, spread = (self.along(self.weights[name], 3) for name in ("mean", "spread"))
        return (h - mean) / (spread + 1e-8)

    def norm(self, h, axes=None):
        """A batch norm, as Flax or as Equinox writes it."""
        wide = h.astype(jnp.promote_types(h.dtype, jnp.float32))
        mean = lambda h: h.mean(axes or self.others, keepdims=True)
        centre = mean(wide)
        if self.pick(True, True, False):
            variance = jnp.maximum(mean(wide * wide) - centre * centre, 0)
            wide = (wide - centre) * (lax.rsqrt(variance + 1e-3) * self.vector(wide))
        else:
            wide = (wide - centre) / jnp.sqrt(mean((wide - centre) ** 2) + 1e-3) * self.vector(wide)
        return (wide + self.vector(wide)).astype(h.dtype)


def _epilogue(h, draw):
    y = draw.depthwise(h)
    for _ in range(draw.pick(1, 2, 2)):
        y = y + draw.pick(h, draw.term(h), draw.term(h))
    return draw.activation(y)


def _cancelling_epilogue(h, draw):
    mean = draw.along(draw.weights["mean"], 3)
    return draw.pick(lambda y: y - mean, lambda y: y + -h)(draw.copy(h)) + draw.vector(h)


def _another_axis(h, draw):
    term = draw.vector(h, draw.pick(*draw.others))
    return draw.depthwise(draw.depthwise(h * term) + term) * term


def _reshapes(h, draw):
    shape = draw.pick((N * N, N, N), (N, N, N * N), (N, N * N, N), (N, 1, N, N, N))
    scaled = lambda h: (h.reshape(shape) * draw.weights["vectors"][0].reshape(along)).reshape(SHAPE)
    axis = draw.pick(*(i for i, extent in enumerate(shape) if extent == N))
    along = [N if i == axis else 1 for i in range(len(shape))]
    return scaled(draw.depthwise(scaled(h)))


def _another_user(h, draw):
    shifted = h + draw.term(h)
    y = draw.depthwise(activated := draw.activation(shifted))
    return draw.activation(y + draw.term(h)) * draw.pick(shifted, activated, y)


def _sums_in_stages(h, draw):
    """A division between the stages may broadcast, and a stage may sum an axis that was added for it."""
    y = draw.pick(draw.depthwise, draw.depthwise, draw.pointwise)(h[:, :, :1])
    partial = draw.pick(y, y, y[None]).sum(0)
    partial /= draw.pick(N, jnp.full((N,) * partial.ndim, N, h.dtype))
    total = partial.sum([i for i in range(partial.ndim) if i != draw.axis + partial.ndim - 4])
    return h + draw.along(total + (y * y).mean(draw.others))


def _by_hand(h, draw):
    half = h if h.dtype == jnp.float64 else h.astype(jnp.bfloat16)
    return draw.norm(draw.depthwise(draw.activation(draw.norm(draw.layer(half))))).astype(h.dtype)


def _inference_norm(h, draw):
    """Without an epsilon, vectors that coincide would put a zero exactly on a ReLU's corner."""
    y = (draw.layer(h) - draw.vector(h)) * (lax.rsqrt(draw.vector(h) ** 2 + 1e-3) * draw.vector(h)) + draw.vector(h)
    return draw.pick(draw.activation, lambda y: y + h)(y)


def _padded(h, draw):
    """The layer pads what the pad does not, so that the shape stays."""
    edges = [draw.pick((0, 1), (1, 0), (1, 1), (0, 2), (2, 0), (-1, 1)) for _ in range(2)]
    rest = [((2 - sum(each)) // 2, (3 - sum(each)) // 2) for each in edges]
    config = [(*each, 0) for each in edges]
    config.insert(draw.axis - 1, draw.pick((0, 0, 0), (0, 0, 0), (0, 0, 0), (1, -1, 0)))
    pad = lambda h: lax.pad(h, jnp.asarray(draw.pick(0, 0, 0, 1), h.dtype), [(0, 0, 0), *config])
    steps = lambda h: draw.activation(h * draw.vector(h) + draw.vector(h))
    h, w = draw.pick(pad, lambda h: pad(steps(h)), lambda h: steps(pad(h)))(h), draw.pick("depthwise", "dense")
    layout, w = "NHWC" if draw.axis == 3 else "NCHW", draw.weights[w].astype(h.dtype)
    return lax.conv_general_dilated(h, w, (1, 1), rest, None, None, (layout, "HWIO", layout), N // w.shape[2])


def _two_pass_norms(h, draw):
    """As Keras writes them, or with a variance about something other than the mean."""

    def norm(h):
        wide = h.astype(jnp.promote_types(h.dtype, jnp.float32))
        mean = lambda h, axes=draw.others: h.mean(axes, keepdims=True)
        not_the_mean = draw.pick(
            mean(wide) / 2, mean(wide, (0, 1, 2)), mean(wide * 2), wide.sum(draw.others, keepdims=True) / N
        )
        variance = draw.pick(*[wide.var(draw.others, keepdims=True)] * 2, mean((wide - not_the_mean) ** 2))
        scale = lax.rsqrt(variance + 1e-3) * draw.vector(wide)
        return (wide * scale + (-mean(wide) * scale + draw.vector(wide))).astype(h.dtype)

    return norm(draw.pick(draw.depthwise, draw.copy)(draw.activation(norm(draw.layer(h)))))


def _join(h, draw):
    """Its sum or its result may be read again, before the next layer or after it, or by that layer's epilogue."""
    h, steps = draw.dense(h), lambda y: draw.pick(draw.norm, draw.norm, draw.affine, lambda y: y + draw.term(y))(y)
    shortcut = draw.pick(lambda: h, lambda: h, lambda: steps(draw.dense(h)), lambda: jnp.sin(h))()
    total = draw.pick(jnp.add, jnp.add, lambda a, b: b + a, jnp.subtract)(steps(draw.dense(h)), shortcut)
    joined = draw.pick(draw.activation, draw.activation, jax.nn.relu, draw.affine)(total)
    other = draw.pick(lambda: joined, lambda: joined, lambda: total, lambda: draw.dense(joined), lambda: h)()
    y = draw.pick(draw.dense, draw.dense, draw.depthwise)(joined)
    return draw.dense(draw.pick(steps, lambda y: y)(y) + other)


def _mlp(h, draw):
    h, biased = draw.dense(h), lambda y: y + draw.term(y)
    wide, gate = biased(draw.dense(h)), draw.pick(biased, lambda y: y)(draw.dense(h))
    act = draw.activation
    y = draw.dense(
        draw.pick(lambda: act(wide), lambda: gate * act(wide), lambda: act(wide) * gate, lambda: act(wide * gate))()
    )
    gain = lambda y: draw.pick(jnp.multiply, jnp.divide)(y, draw.pick(draw.term(y), draw.vector(y, draw.others[0])))
    orders = lambda: gain(biased(y)) + h, lambda: h + gain(y), lambda: biased(gain(y)) + h, lambda: gain(y + h)
    return draw.dense(draw.pick(act, lambda y: y)(draw.pick(orders[0], *orders)()))


def _excited(h, draw):
    """The gate may lie along other axes, and the gated array may be read again."""
    y = draw.pick(draw.norm, draw.norm, draw.affine, lambda y: y + h)(draw.pick(draw.copy, draw.depthwise)(h))
    y, axes = draw.activation(y), draw.pick(*[draw.others[1:]] * 4, draw.others[:2], draw.others[2:])
    pooled = lambda taps: lax.reduce_window(y, 0.0, lax.add, *[[taps if i in axes else 1 for i in range(4)]] * 2) / 16
    staged = lambda between: between(y.mean(axes[0], keepdims=True)).mean(axes[1:], keepdims=True)
    means = lambda: pooled(N), lambda: pooled(3), lambda: staged(lambda m: m), lambda: staged(jnp.transpose)
    gate = jax.nn.sigmoid(draw.pick(*[lambda: y.mean(axes, keepdims=True)] * 4, *means)())
    gated = draw.pick(lambda: y * gate, lambda: y * gate, lambda: gate * y, lambda: y + gate)()
    out = draw.dense(draw.pick(lambda y: y, lambda y: y, lambda y: y, draw.activation)(gated))
    return draw.pick(lambda: out, lambda: draw.norm(out), lambda: out + gated, lambda: out + y)()


def _pooled(h, draw):
    """A window may lie along any axes. The result is tiled to the input's shape."""
    axes = [draw.pick((1, 1, (0, 0)), (1, 1, (0, 0)), (2, 2, (0, 0)), (3, 2, (1, 1)), (2, 1, (0, 1))) for _ in SHAPE]
    normed = lambda h: draw.pick(jax.nn.relu, draw.activation)(draw.norm(draw.depthwise(h)))
    y = lax.reduce_window(draw.pick(draw.copy, lambda h: h, normed)(h), -np.inf, lax.max, *zip(*axes))
    return jnp.tile(y, [N // n for n in y.shape])


def _attention(h, draw):
    """One head, with as many queries as keys."""
    q, k, v = (jnp.tanh(draw.depthwise(h) * draw.vector(h)).reshape(32, 8) for _ in range(3))
    mask, bias = np.tri(32, k=draw.pick(0, -1), dtype=bool), jnp.tile(draw.weights["vectors"], (8, 8))
    steps = lambda s: s / 3, lambda s: s + bias, lambda s: jnp.where(mask, s, -1e9), lambda s: s * bias[:, :1]
    misses = lambda s: bias - s, lambda s: jnp.where(mask, s, -1), lambda s: s * bias, lambda s: s + s.T
    logits = q @ k.T
    for _ in range(2):
        logits = draw.pick(*steps, *steps, *misses, jnp.transpose)(logits)
    powers = jnp.exp(logits - logits.max(draw.pick(1, 1, 1, 0), keepdims=True))
    weights = powers / powers.sum(draw.pick(1, 1, 1, 0), keepdims=draw.pick(True, True, True, False))
    where = draw.pick(mask, mask, mask.T)
    weights = draw.pick(weights, weights, jax.nn.softmax(logits, where=where), jnp.where(where, weights, 0))
    return (draw.pick(weights, weights, weights, weights.T) @ v).reshape(SHAPE)


def _upsampled(h, draw):
    """A dense filter's gradient is rounded to half. Of large values, luck would decide which of its taps overflow."""
    h = jnp.tanh(h)
    small, rows = h[:, ::2, ::2] if draw.axis == 3 else h[..., ::2, ::2], 1 if draw.axis == 3 else 2
    taken = lambda *indices: small.take(np.array(indices), rows, mode="clip").repeat(2, rows + 1)
    spellings = (
        lambda: jax.image.resize(small, SHAPE, "nearest"),
        lambda: small.repeat(2, rows).repeat(2, rows + 1),
        lambda: taken(0, 0, 1, 1),
        lambda: taken(0, 1, 1, 1),
        lambda: jnp.tile(small, [N // n for n in small.shape]),
        lambda: h[::2].repeat(2, 0),
    )
    return draw.conv(draw.pick(*spellings)(), draw.weights["dense"][: draw.pick(2, 3)])


def _activated_norm(h, draw):
    """A batch, instance or layer norm, perhaps with a scale and a shift for each image."""
    y = draw.norm(draw.pick(draw.copy, draw.pointwise)(h), draw.pick(draw.others, *[draw.others[1:]] * 2, (draw.axis,)))
    by_image = lambda y: y * (1 + draw.vector(y, 0) * draw.vector(y)) + draw.vector(y, 0)
    return draw.pointwise(draw.pick(jax.nn.silu, draw.activation)(draw.pick(by_image, draw.affine, lambda y: y)(y)))


def _norm_within_images(h, draw):
    """A layer, RMS or group norm, whose mean, squares or vectors may be of other axes or arrays."""
    h = draw.pick(draw.copy, lambda h: draw.copy(h) + draw.vector(h), lambda h: h + draw.vector(h, 0))(h)
    shape = draw.pick(SHAPE, (*SHAPE[: draw.axis], 2, 2, *SHAPE[draw.axis + 1 :]))
    x, inner = h.reshape(shape), (draw.axis + len(shape) - 4,)
    by_group = tuple(i for i in range(1, len(shape)) if i != draw.axis)
    axes = draw.pick(inner, inner, by_group, by_group, by_group, (2,))
    mean = lambda x: x.mean(draw.pick(*[axes] * 8, inner, by_group), keepdims=True)
    centred = x - mean(x) if draw.pick(True, True, False) else x
    squares = *[lambda: mean(centred**2)] * 4, lambda: jnp.maximum(mean(x * x) - mean(x) ** 2, 0), lambda: mean(x * x)
    n = draw.pick(lambda v: centred * lax.rsqrt(v), lambda v: centred / jnp.sqrt(v))(draw.pick(*squares)() + 1e-3)
    by_image = lambda y: y * (1 + draw.vector(y, 0) * draw.vector(y)) + draw.vector(y, draw.pick(0, 0, 2))
    y = draw.pick(by_image, lambda y: y)(draw.affine(n.reshape(SHAPE)))
    return draw.pointwise(draw.activation(y + draw.copy(h) if draw.pick(True, False) else y))


def _concatenated(h, draw):
    """A dense filter's gradient is rounded to half, so the values are bounded. Others may read the joined array."""
    h = draw.copy(jnp.tanh(h))
    other, w = draw.pick(draw.copy, draw.depthwise, jnp.sin, lambda h: h)(h), draw.weights["dense"]
    parts = draw.pick([h, other], [other, h], [h, other], [h, other, h])
    axis = draw.pick(draw.axis, draw.axis, draw.axis, 0)
    joined, layout = jnp.concatenate(parts, axis), "NHWC" if draw.axis == 3 else "NCHW"
    w = jnp.concatenate([w, w[::-1], -w][: joined.shape[draw.axis] // N], 2).astype(h.dtype)
    y = lax.conv_general_dilated(joined, w, (1, 1), "SAME", dimension_numbers=(layout, "HWIO", layout))
    y = draw.pick(draw.activation, draw.affine, lambda y: draw.activation(y + draw.vector(y)))(
        y[:N] if axis == 0 else y
    )
    return draw.pick(lambda: y, lambda: y, lambda: y + h, lambda: y + joined.mean())()


BLOCKS = {
    "prologue": lambda h, draw: draw.depthwise(draw.activation(draw.affine(h))),
    "standardised input": lambda h, draw: draw.depthwise(draw.standardise(h)),
    "standardised output": lambda h, draw: draw.standardise(draw.copy(h)),
    "epilogue": _epilogue,
    "an epilogue that cancels": _cancelling_epilogue,
    "norms around a layer": lambda h, draw: draw.norm(draw.depthwise(draw.activation(draw.norm(draw.layer(h))))),
    "a norm over other axes": lambda h, draw: draw.norm(draw.depthwise(h), draw.pick((1, 2), (0, 1, 3), (3,))),
    "sums in stages": _sums_in_stages,
    "terms along another axis": _another_axis,
    "reshapes": _reshapes,
    "another user": _another_user,
    "scales after a product": lambda h, draw: draw.affine(draw.layer(h)),
    "a norm in inference": _inference_norm,
    "cast by hand": _by_hand,
    "a pad before a layer": _padded,
    "norms in two passes": _two_pass_norms,
    "a residual join": _join,
    "an MLP": _mlp,
    "squeeze and excitation": _excited,
    "max pooling": _pooled,
    "attention": _attention,
    "upsampling": _upsampled,
    "an activated norm": _activated_norm,
    "a norm within images": _norm_within_images,
    "a concatenation": _concatenated,
}

# The mean and the spread of each channel of the input.
VALUES = {
    "ordinary": ([0, 0.5, -1, 2], [1, 1, 2, 0.5]),
    "means far above the spread": ([3e3, -1e4, 1e3, 2e4], [0.3, 0.7, 1.1, 3]),
    "constant channels": ([0.7, 0, -3.3, 0.1], [0, 0, 0, 1]),
    "tiny": ([0, 0, 1e-6, 0], [1e-6, 1e-4, 1e-7, 1e-5]),
    "huge": ([0, 0, 1e4, 0], [1e3, 3e3, 1e3, 1e4]),
    "zeros": ([0] * N, [1] * N),
    "inf and NaN": ([0] * N, [1] * N),
}


def _block(name, seed):
    return lambda h, weights: BLOCKS[name](h, Draw(seed, weights))


@dataclasses.dataclass(frozen=True)
class Program:
    """A function of `x` and the weights. Successive seeds start with each block in turn, which so meets the input."""

    seed: int
    only: str | None = None  # A block that is to be the whole program.

    @functools.cached_property
    def blocks(self):
        """The name of each, that of the control flow around it, and the seed of its choices."""
        rng, names = random.Random(self.seed), list(BLOCKS)
        if self.only:
            return [(self.only, "plain", self.seed)]
        chosen = [names[self.seed % len(names)], *rng.choices(names, k=rng.choice([0, 0, 1, 2]))]
        return [(name, rng.choice(["plain", "plain", rng.choice(_CONTROL_FLOW)]), rng.random()) for name in chosen]

    def __call__(self, x, weights):
        for name, wrapper, seed in self.blocks:
            x = WRAPPERS[wrapper](_block(name, seed))(x, weights)
        return x

    def __str__(self):
        return f"program {self.seed} ({'; '.join(f'{name}, {wrapper}' for name, wrapper, _ in self.blocks)})"

    @contextlib.contextmanager
    def card(self):
        """Some patterns wait for a card. These layers are too small for its kernels, unless a block is about one."""
        names, takes_steps = {name for name, *_ in self.blocks}, layer.takes_steps
        is_pointwise = lambda spec: spec.is_dense and spec.is_pointwise
        with contextlib.ExitStack() as stack:
            patch = lambda module, **changes: stack.enter_context(mock.patch.multiple(module, **changes))
            patch(card, current=lambda: Device("cuda", None, (9, 0)))
            if "a norm within images" in names:
                patch(norm, why_no_kernel_for=lambda *_: None)
            if names & {"a residual join", "an MLP", "squeeze and excitation"}:
                is_wanted = lambda work: is_pointwise(work.spec) or "pooled" in work.results
                takes = lambda work, options: is_wanted(work) or takes_steps(work, options)
                patch(layer, may_take_steps=lambda *_: True, takes_steps=takes)
            if "a concatenation" in names:
                patch(concatenation, _LEAST_BYTES=1, _CHANNELS=N)
                patch(
                    layer,
                    may_take_steps=lambda *_: True,
                    takes_steps=lambda work, options: work.spec.is_dense or takes_steps(work, options),
                )
            yield

    def weights(self, values):
        rng, (mean, spread) = np.random.default_rng(self.seed), VALUES[values]
        vectors = rng.uniform(0.5, 2, (N, N)) * rng.choice([-1, 1], (N, N))
        filters = dict(depthwise=rng.normal(size=(3, 3, 1, N)) / 3, dense=rng.normal(size=(3, 3, N, N)) / 4)
        return {name: np.float32(w) for name, w in dict(filters, vectors=vectors, mean=mean, spread=spread).items()}

    def arguments(self, values, draw):
        """`x` and the weights, a direction in which to move them, and a cotangent."""
        rng, weights = np.random.default_rng([self.seed, draw]), self.weights(values)
        x = np.float32(weights["mean"] + weights["spread"] * rng.normal(size=SHAPE))
        if values == "zeros":
            x *= rng.random(SHAPE) < 0.2
        if values == "inf and NaN":
            x[(0, *rng.integers(N, size=3))] = [np.inf, -np.inf, np.nan][draw % 3]
        noise = lambda like: np.float32(rng.normal(size=like.shape))
        moves = {name: noise(w) * (weights["spread"] if w.ndim == 1 else 1) for name, w in weights.items()}
        return (x, weights), (noise(x) * weights["spread"], moves), noise(x)
