"""Ways to wrap a layer in control flow and custom derivatives, and a way to see what a function traces to."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

from jconv.ir import tracing


class RewriteTestCase(parameterized.TestCase):
    platform = "cpu"  # The rewriting is the same everywhere, and a GPU is slow to compile many small programs.

    def setUp(self):
        self.enterContext(jax.default_device(jax.devices(self.platform)[0]))
        self.enterContext(jax.default_matmul_precision("highest"))


def ops(f, *args, named=None):
    return [op for op in tracing.trace(f, args).program.walk() if named is None or op.name in named]


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def relative_error(got, want):
    got, want = (np.concatenate([np.ravel(x).astype(np.float64) for x in jax.tree.leaves(t)]) for t in (got, want))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def _custom_jvp(layer):
    f = jax.custom_jvp(layer)
    f.defjvp(lambda primals, tangents: (layer(*primals), 3 * jax.jvp(layer, primals, tangents)[1]))
    return f


def _custom_vjp(layer):
    f = jax.custom_vjp(layer)
    f.defvjp(lambda *args: (layer(*args), args), lambda args, dy: jax.vjp(layer, *args)[1](3 * dy))
    return f


def _mesh():
    return jax.sharding.Mesh(jax.devices()[:1], ("data",))


def _shard_map(layer):
    specs = dict(in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))
    return jax.shard_map(layer, mesh=_mesh(), check_vma=False, **specs)


def _while(layer):
    return lambda x, w: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(c[1], w)), (0, x))[1]


# Each takes a `layer(x, w)` that keeps x's shape. The custom derivatives are wrong by a factor of 3, so that it shows
# if they are lost.
WRAPPERS = {
    "plain": lambda layer: layer,
    "jit": jax.jit,
    "placing_jit": lambda layer: jax.jit(layer, out_shardings=jax.NamedSharding(_mesh(), jax.P("data"))),
    "scan": lambda layer: lambda x, w: lax.scan(lambda c, _: (layer(c, w),) * 2, x, length=2)[1].sum(0),
    "while": _while,
    "cond": lambda layer: lambda x, w: lax.cond(jnp.isfinite(x).all(), layer, lambda x, w: x, x, w),
    "platform": lambda layer: lambda x, w: lax.platform_dependent(x, w, tpu=lambda x, w: x, default=layer),
    "checkpoint": jax.checkpoint,
    "shard_map": _shard_map,
    "custom_jvp": _custom_jvp,
    "custom_vjp": _custom_vjp,
}


def with_derivative(name, f):
    """`f`'s value and derivatives: in forward mode for `while`, which has no other."""
    if name == "while":
        return lambda x, w: jax.jvp(f, (x, w), (x, w))
    return jax.value_and_grad(lambda x, w: jnp.square(f(x, w)).mean(), (0, 1))
