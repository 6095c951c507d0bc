"""Squeeze and excitation gives what it did, and keeps no float32 copy of its activation."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
import precision
from benchmarks import models
from tests import cases
from tests.transforms.fusions import MEANS, C, conv, results, statistics, under_a_mesh, walk
from tests.transforms.programs import normal, relative_error


def block(arrays, activation=jax.nn.silu, axes=(1, 2), between=lambda z: z, squeeze=None):
    """A norm of a half array, its activation, and a gate from that activation's means."""
    x = arrays["x"].astype(jnp.promote_types(arrays["x"].dtype, "float32"))
    mean, gain, bias = (jnp.expand_dims(arrays[name], (0, *axes)) for name in "msb")
    h = activation(between((x - mean) * gain + bias))
    return h * jax.nn.sigmoid(squeeze(h) if squeeze else h.mean(axes, keepdims=True))


def operands(shape=(2, 5, 6, C), mean=0):
    x = (normal(0, *shape) + mean).astype("float16")
    return dict(x=x, m=normal(1, C) + mean, s=normal(2, C), b=normal(3, C))


def passes(f, arrays):
    """How many of the forward pass's ops the pattern has replaced."""
    names = (op.params["call_jaxpr"].jaxpr.debug_info.func_name for op in walk(f, arrays) if "call_jaxpr" in op.params)
    return sum(name in ("squeezed", "excited") for name in names)


class GatesTest(parameterized.TestCase):
    def setUp(self):
        self.enterContext(jconv.options(target=None if cases.ON_GPU else "sm_90"))

    def assert_right(self, transform, f, arrays):
        """Against float64. What is a half array's derivative is rounded to half."""
        got = jax.jit(transform(jconv.accelerate(f)))(arrays)
        with jax.enable_x64():
            want = jax.jit(transform(f))(jax.tree.map(np.float64, arrays))
        for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
            self.assertLess(relative_error(a, np.asarray(b)), 1e-3 if a.dtype == "float16" else 1e-5)

    @parameterized.parameters(
        (jax.nn.silu, (2, 5, 6, C), (1, 2), 0),
        (jax.nn.hard_swish, (2, C, 5, 6), (2, 3), 100),
        (jax.nn.mish, (3, 7, C), (1,), 0),
    )
    def test_values_and_gradients(self, activation, shape, axes, mean):
        f, arrays = lambda arrays: block(arrays, activation, axes), operands(shape, mean)
        self.assertEqual(passes(jconv.accelerate(f), arrays), 2)
        self.assert_right(lambda f: jax.value_and_grad(lambda a: (f(a) ** 2).sum()), f, arrays)

    @parameterized.parameters(C, 1)
    def test_a_bias_between_the_layer_and_its_batch_norm(self, groups):
        class Block(nn.Module):
            @nn.compact
            def __call__(self, x):
                y = nn.Conv(C, (3, 3), feature_group_count=groups, bias_init=nn.initializers.normal(1))(x)
                h = nn.silu(nn.BatchNorm(use_running_average=False)(y))
                return nn.Conv(C, (3, 3))(h * nn.sigmoid(h.mean((1, 2), keepdims=True)))

        x = normal(0, 2, 5, 6, C)
        variables = Block().init(jax.random.key(0), x)
        f = lambda x: Block().apply(variables, x, mutable=True)[0]
        self.assertEqual(passes(precision.autocast(f), x), 2)
        got, want = (jax.tree.leaves(results(each, x)) for each in (precision.autocast(f), f))
        for a, b in zip(got, want, strict=True):
            self.assertLess(relative_error(a, b), 3e-3)

    @parameterized.parameters(*MEANS)
    def test_other_spellings_of_the_mean(self, name):
        f = lambda arrays: block(arrays, squeeze=MEANS[name])
        self.assertEqual(passes(jconv.accelerate(f), operands()), 2)
        self.assert_right(lambda f: jax.value_and_grad(lambda a: (f(a) ** 2).sum()), f, operands())

    @parameterized.parameters(
        lambda h: nn.avg_pool(h, (4, 6), (4, 6)),
        lambda h: nn.avg_pool(h, (5, 6), (5, 6), ((1, 0), (0, 0))),
        lambda h: nn.avg_pool(h, (1, 6), (5, 1)),
        lambda h: (h.mean(1, keepdims=True) / jnp.arange(1, 7)[:, None]).mean(2, keepdims=True),
        lambda h: (rows := h.mean(1, keepdims=True)).mean(2, keepdims=True) + rows[:, :, :1],
        lambda h: h.mean(1).astype("bfloat16").astype(h.dtype).mean(1)[:, None, None],
    )
    def test_what_is_no_sum_over_each_image(self, squeeze):
        f = lambda arrays: block(arrays, squeeze=squeeze)
        self.assertEqual(passes(jconv.accelerate(f), operands()), 1)
        rounding = lambda f: jax.jit(f, compiler_options={"xla_allow_excess_precision": False})(operands())
        self.assertLess(relative_error(rounding(jconv.accelerate(f)), rounding(f)), 1e-5)

    def test_a_backward_pass_of_its_own_is_given_no_float32_activation(self):
        def f(arrays):
            y, mean, squares = statistics(conv(arrays["x"], jnp.ones((3, 3, 1, C), "float16"), None).astype("float32"))
            return block(arrays | dict(x=y, m=mean, s=squares)).astype("float16")

        arrays = operands((32, 64, 64, C))
        _, pull_back = jax.eval_shape(functools.partial(jax.vjp, jconv.accelerate(f)), arrays)
        saved = {leaf.dtype.name for leaf in jax.tree.leaves(pull_back) if leaf.shape == arrays["x"].shape}
        self.assertEqual(saved, {"float16"})

    def test_other_derivatives_and_vmap(self):
        def every(f):
            by_gain = lambda arrays: lambda s: (f(arrays | dict(s=s, m=s / 2)) ** 2).sum()
            return lambda a: (jax.hessian(by_gain(a))(a["s"]), jax.jacrev(jax.grad(by_gain(a)))(a["s"]))

        self.assert_right(every, block, operands())

    def test_a_gradient_can_be_transposed(self):
        def there_and_back(f):
            def tangent(a):
                y, pull_back = jax.vjp(lambda s: f(a | dict(s=s)), a["s"])
                return jax.linear_transpose(pull_back, y)((a["b"],))

            return tangent

        self.assert_right(there_and_back, block, operands())

    @parameterized.parameters("Explicit", "Auto")
    def test_a_split_batch(self, kind):
        f, arrays = block, operands()
        loss = lambda f: jax.jit(jax.grad(lambda arrays: (f(arrays) ** 2).sum()))
        want = loss(f)(arrays)
        with under_a_mesh(getattr(jax.sharding.AxisType, kind)):
            got = loss(jconv.accelerate(f))(arrays | dict(x=jax.device_put(arrays["x"], jax.P("data"))))
        self.assertLess(relative_error(got, want), 1e-3)

    @parameterized.parameters(
        lambda h: jnp.reshape(h.sum(1), (2, 1, 6, C), out_sharding=jax.P()).sum((1, 2)),
        lambda h: jnp.reshape(h, (2, 5, 6, 1, C), out_sharding=jax.P()).sum((1, 2, 3)),
    )
    def test_a_squeeze_that_gathers_its_batch(self, squeeze):
        f = lambda arrays: block(arrays, squeeze=lambda h: squeeze(h)[0] / 30)
        with under_a_mesh(jax.sharding.AxisType.Explicit):
            arrays = operands() | dict(x=jax.device_put(operands()["x"], jax.P("data")))
            self.assertLess(relative_error(jax.jit(jconv.accelerate(f))(arrays), jax.jit(f)(arrays)), 1e-5)

    def test_under_shard_map(self):
        arrays, specs = operands(), dict.fromkeys("msb", jax.P()) | dict(x=jax.P("data"))
        loss = lambda f: jax.jit(jax.grad(lambda arrays: (f(arrays) ** 2).sum()))
        want = loss(block)(arrays)
        with under_a_mesh(jax.sharding.AxisType.Auto):
            got = loss(jax.shard_map(jconv.accelerate(block), in_specs=(specs,), out_specs=jax.P("data")))(arrays)
        self.assertLess(relative_error(got, want), 1e-3)

    def test_each_direction_takes_its_sums_in_one_kernel(self):
        f = jax.grad(lambda arrays: (jconv.accelerate(block)(arrays) ** 2).sum())
        with jconv.options(target="sm_90"):
            rows = jconv.explain(f, operands((32, 14, 14, C)))
        found = [(row.op, row.algorithm, row.fused[-1]) for row in rows]
        self.assertEqual(found, [(op, "pallas_norm", "squeeze") for op in ("forward", "input_grad")])

    def test_a_nan_reaches_what_it_did(self):
        arrays = operands()
        arrays["x"] = arrays["x"].at[1, 2, 3, 4].set(np.nan)
        got, want = (jax.tree.leaves(results(f, arrays)) for f in (jconv.accelerate(block), block))
        for a, b in zip(got, want, strict=True):
            np.testing.assert_array_equal(np.isnan(a), np.isnan(b))

    @parameterized.parameters(
        (lambda a: block(a | dict(x=jnp.sin(a["x"]))), "no half array in memory"),
        (lambda a: block(a, between=lambda z: z * a["s"] + a["b"]), "lose digits"),
        (lambda a: block(a, between=lambda z: z.astype("bfloat16").astype("float32")), "in bfloat16"),
    )
    def test_near_misses(self, f, reason):
        misses = jconv.explain(jconv.accelerate(f), operands()).misses
        self.assertRegex(next(miss.reason for miss in misses if miss.pattern == "gate"), reason)
        self.assertEqual(passes(jconv.accelerate(f), operands()), 0)

    def test_a_bias_of_one_number_does_not_hide_the_channels(self):
        def f(a):
            h = jax.nn.silu(a["x"].astype(jnp.promote_types(a["x"].dtype, "float32")) * a["s"] + 0.5)
            return h * h.mean((1, 2), keepdims=True)

        self.assertEqual(passes(jconv.accelerate(f), operands()), 2)
        self.assert_right(lambda f: f, f, operands())

    def test_an_image_without_rows(self):
        gradient = jax.grad(lambda a: jconv.accelerate(block)(a).sum())(operands((2, 0, 6, C)))
        np.testing.assert_array_equal(gradient["s"], 0)

    def test_it_is_found_in_efficientnet(self):
        network = models.NETWORKS["efficientnet_b0"].shrunk()
        variables = jax.eval_shape(network.model.init, jax.random.key(0), x := np.ones(network.shape, "float32"))
        f = precision.autocast(lambda variables: network.model.apply(variables, x, mutable=True))
        self.assertEqual(passes(f, variables), 2 * 3 + 1)  # Its head is only summed.


if __name__ == "__main__":
    absltest.main()
