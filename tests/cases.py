"""One way to describe a layer and to check its three passes, shared by the tests of every algorithm."""

import dataclasses
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jconv
from jconv import testing

ON_GPU = jax.default_backend() == "gpu"
LONG = os.environ.get("JCONV_LONG_TESTS") == "1"

# By the dtype of the result. The operands are rounded before the reference sees them, so only the sums and one last
# rounding are left: half an ulp at worst.
RTOL = {"float64": 1e-13, "float32": 1e-5, "float16": 5e-4, "bfloat16": 4e-3, "int32": 0}


@dataclasses.dataclass(frozen=True)
class Case:
    """A layer, channels last. `x` is (batch, *size, channels)."""

    x: tuple
    taps: tuple
    out: int
    groups: int = 1
    stride: object = 1
    padding: object = "VALID"
    dilation: object = 1
    flip: bool = False
    dtype: str = "float32"
    layout: object = None

    @property
    def keywords(self):
        return {name: getattr(self, name) for name in ("groups", "stride", "padding", "dilation", "flip", "layout")}

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def operands(self, seed=0):
        """x and w in the case's layout and dtype."""
        x = random(self.x, self.dtype, seed)
        w = random((*self.taps, self.x[-1] // self.groups, self.out), self.dtype, seed + 1)
        if self.layout is None:
            return x, w
        spatial = "DHW"[3 - len(self.taps) :]
        x_letters, w_letters = (self.layout, f"OI{spatial}") if isinstance(self.layout, str) else self.layout[:2]
        return np.einsum(f"N{spatial}C->{x_letters}", x), np.einsum(f"{spatial}IO->{w_letters}", w)


def depthwise(x, taps, multiplier=1, **fields):
    return Case(x, taps, x[-1] * multiplier, x[-1], **fields)


def random(shape, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    if jnp.issubdtype(dtype, jnp.integer):
        return rng.integers(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max, shape, endpoint=True).astype(dtype)
    return rng.standard_normal(shape, "float64" if dtype == "float64" else "float32").astype(jnp.dtype(dtype))


def grid(**choices):
    """Every combination of the choices, as dicts."""
    return [dict(zip(choices, values)) for values in itertools.product(*choices.values())]


def sample(cases, count, seed=0):
    """A seeded sample, since each case is a compilation. With `JCONV_LONG_TESTS=1`, all the cases."""
    if LONG or len(cases) <= count:
        return list(cases)
    return [cases[i] for i in sorted(np.random.default_rng(seed).choice(len(cases), count, replace=False))]


def assert_close(got, want, rtol, name="result"):
    """Bounds the error's norm, and each error too: in a large array, a few wrong values hardly move the norm.

    A value may be off by its own rounding, and by the noise of its sum, which follows the size of a typical value.
    """
    testing.assert_close(got, want, rtol, name)
    got, want = np.asarray(got).astype(float), np.asarray(want).astype(float)
    typical = np.sqrt(np.square(want).sum() / max(np.count_nonzero(want), 1))
    wrong = np.abs(got - want) > rtol * (2 * np.abs(want) + 8 * typical)
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(f"{name} has {wrong.sum()} wrong values: at {first}, {got[first]:g} for {want[first]:g}")


def three_passes(case, algorithm, x, w, dy):
    """The output and both gradients, through the public function and `jax.vjp`."""

    @jax.jit
    def passes(x, w, dy):
        layer = lambda x, w: jconv.conv(x, w, **case.keywords, precision="highest", algorithm=algorithm)
        y, pull_back = jax.vjp(layer, x, w)
        return y, *pull_back(dy)

    return passes(x, w, dy)


class ConvTestCase(parameterized.TestCase):
    def assert_close(self, got, want, name="result", rtol=None):
        assert_close(got, want, RTOL[got.dtype.name] if rtol is None else rtol, name)

    def check(self, case, algorithm=None, rtol=None):
        """Compares the three passes with the float64 reference."""
        x, w = case.operands()
        y = testing.conv(x, w, **case.keywords)
        dy = random(y.shape, case.dtype, seed=2)
        dx = testing.conv_input_grad(dy, w, x.shape, **case.keywords)
        dw = testing.conv_filter_grad(x, dy, w.shape, **case.keywords)
        for name, got, want in zip(("y", "dx", "dw"), three_passes(case, algorithm, x, w, dy), (y, dx, dw)):
            self.assertEqual(got.dtype, x.dtype)
            self.assert_close(got, want, f"{name} of {case}", rtol)
