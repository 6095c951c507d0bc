"""The sum of a stream and a branch goes into the kernel of the norm after it."""

import functools
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax
from jax.sharding import AxisType

import jconv
import precision
from benchmarks import models
from jconv import compat
from jconv.testing import assert_close
from tests.transforms.fusion_norm_test import C, PlainNormTestCase, norms, standard
from tests.transforms.fusions import under_a_mesh, unpacked, walk
from tests.transforms.programs import normal

HALF_RTOL = 2e-3


def operands():
    shapes = dict(x=(4, 32, C), h=(4, 32, C), g=(C,), b=(C,))
    arrays = {name: jnp.asarray(1 + normal(i, *shape)) for i, (name, shape) in enumerate(shapes.items())}
    return arrays | {"h": arrays["h"].astype("float16")}


def wide(h):
    return h.astype("float32")


def block(stream, g=1.5):
    return stream + jnp.sin(standard(stream) * g)


whole = unpacked(lambda x, h, g, b: block(x + 0.5 * (wide(h) + b), g))

FOUND = {
    "a bias and a gain": (whole, "branch input_bias"),
    "the branch first": (unpacked(lambda x, h: block(wide(h) + x)), "branch"),
    "a norm after the sum": (unpacked(lambda x, h, b: standard(x + (wide(h) + b)) * 2), "branch input_bias"),
    "an earlier reader": (unpacked(lambda x, h: jnp.cos(s := x + wide(h) * -3) + block(s)), "branch"),
    "a still stream": (unpacked(lambda h: block(np.ones(h.shape, "float32") + wide(h))), "branch"),
    "in a loop": (unpacked(lambda x, h: lax.fori_loop(0, 2, lambda _, x: block(x + wide(h)), x)), "branch"),
}
NEAR_MISSES = {
    "a learned gain": lambda x, h, b: block(x + wide(h) * b),
    "a bias after the gain": lambda x, h, b: block(x + (0.5 * wide(h) + b)),
    "a difference": lambda x, h: block(x - wide(h)),
    "a stream that is computed": lambda x, h: block(jnp.tanh(x) + wide(h)),
    "a gain from the sum": lambda x, h: block(s := x + wide(h), s.max((0, 1))),
    "the sum as a residual": lambda x, h: jax.nn.relu(standard(s := x + wide(h)) + s),
    "channels first": lambda x, h: jnp.sin(standard(x + wide(h), 1)),
}


class BranchTest(PlainNormTestCase):
    def assert_leaves_agree(self, transform, f, arrays):
        got, want = (jax.tree.leaves(jax.jit(transform(each))(arrays)) for each in (jconv.accelerate(f), f))
        for a, b in zip(got, want, strict=True):
            self.assertEqual(jax.typeof(a), jax.typeof(b))
            assert_close(a, b, HALF_RTOL if a.dtype == "float16" else 2e-5)

    @parameterized.parameters(*FOUND)
    def test_finds(self, name):
        f, steps = FOUND[name]
        self.assertEqual(norms(jconv.accelerate(f), operands()), [f"{steps} layer_norm scale"])
        self.assert_leaves_agree(lambda f: jax.value_and_grad(lambda a: jnp.cos(f(a)).sum()), f, operands())

    def test_freeze_finds_it_again(self):
        frozen = jconv.freeze(jconv.accelerate(whole), operands())
        self.assertEqual(norms(frozen, operands()), ["branch input_bias layer_norm scale"])
        assert_close(frozen(operands()), whole(operands()), 2e-5)

    @parameterized.parameters(*NEAR_MISSES)
    def test_a_near_miss(self, name):
        (found,) = norms(jconv.accelerate(unpacked(NEAR_MISSES[name])), operands())
        self.assertNotIn("branch", found)

    @parameterized.named_parameters(
        ("forward mode", lambda f: lambda a: jax.jvp(f, [a], [a])),
        ("by the branch", lambda f: lambda a: jax.jvp(lambda h: f(a | {"h": h}), [a["h"]], [a["h"]])),
        ("second order", lambda f: jax.grad(lambda a: jnp.square(jax.grad(lambda a: (f(a) ** 2).sum())(a)["b"]).sum())),
        ("vmap", lambda f: lambda a: jax.vmap(lambda h: f(a | {"h": h}), 1)(jnp.stack([a["h"], -a["h"]], 1))),
        ("a Jacobian", lambda f: lambda a: jax.jacfwd(lambda b: f(a | {"b": b}))(a["b"])),
        ("checkpoint", lambda f: jax.grad(jax.checkpoint(lambda a: f(a).var()))),
        ("to_lax of a gradient", lambda f: jconv.to_lax(jax.grad(lambda a: f(a).var()))),
        ("a transposed gradient", lambda f: lambda a: jax.linear_transpose(jax.vjp(f, a)[1], a["x"])((a,))),
    )
    def test_under(self, transform):
        self.assert_leaves_agree(transform, whole, operands())

    def test_the_stream_does_not_depend_on_the_norms_gain(self):
        def by_the_gain(f):
            def run(a):
                of_g = lambda g: f(a | {"g": g})
                mapped = jax.vmap(of_g, out_axes=(0, None))(jnp.stack([a["g"], -a["g"]]))
                return mapped, jax.jvp(lambda g: (of_g(g)[0], jnp.sqrt(0 * of_g(g)[1])), [a["g"]], [a["g"]])

            return run

        self.assert_leaves_agree(by_the_gain, unpacked(lambda x, h, g: (standard(s := x + wide(h)) * g, s)), operands())

    @parameterized.parameters(lambda x, h: x, lambda x, h: x + 0.5 * (wide(h) + np.ones(C, "float32")))
    def test_a_norm_that_the_loss_ignores_gives_it_no_nan(self, stream):
        f, arrays = unpacked(lambda x, h: (standard(s := stream(x, h)), 2 * s)), operands()
        arrays["x"] = arrays["x"].at[0, 0, 0].set(np.inf)
        self.assertLen(norms(jconv.accelerate(f), arrays), 1)
        self.assert_leaves_agree(lambda f: jax.grad(lambda a: f(a)[1][1:].sum()), f, arrays)

    @parameterized.parameters(AxisType.Auto, AxisType.Explicit)
    def test_a_split_batch(self, kind):
        with under_a_mesh(kind):
            arrays = {k: jax.device_put(a, jax.P(*["data"] * (a.ndim > 1))) for k, a in operands().items()}
            self.assertStartsWith(*norms(jconv.accelerate(whole), arrays), "branch")
            self.assert_leaves_agree(lambda f: jax.value_and_grad(lambda a: f(a).var()), whole, arrays)

    def test_under_shard_map(self):
        specs = dict(x=jax.P("data"), h=jax.P("data"), g=jax.P(), b=jax.P())
        mapped = functools.partial(jax.shard_map, in_specs=(specs,), out_specs=jax.P("data"))
        with under_a_mesh(AxisType.Auto):
            self.assert_leaves_agree(lambda f: jax.grad(lambda a: mapped(f)(a).var()), whole, operands())

    @pytest.mark.long
    @unittest.skipUnless(compat.HAS_GPU_INTERPRETER, "its other kernels need the interpreter of JAX 0.11")
    def test_a_conformer_under_autocast(self):
        model, x = models.NETWORKS["conformer"].shrunk().model.clone(depth=2), normal(0, 4, 16, 8)
        variables = jax.jit(model.init)(jax.random.key(0), x)
        loss = lambda params: jnp.square(model.apply(variables | {"params": params}, x, mutable=True)[0]).mean()
        gradient = jax.grad(precision.autocast(loss))
        grads = [op for op in walk(gradient, variables["params"]) if op.name == "jconv_norm_grads"]
        streams = [op.outputs[0].dtype for op in grads if op.params["work"].has_branch]
        self.assertEqual(streams.count(jnp.float32), 4)
        got, want = (jax.tree.leaves(jax.jit(f)(variables["params"])) for f in (gradient, jax.grad(loss)))
        assert_close(np.concatenate(got, None), np.concatenate(want, None), 1e-2)


if __name__ == "__main__":
    absltest.main()
