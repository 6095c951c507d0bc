import dataclasses
import functools
import gc
import sys
import warnings
import weakref

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jconv
from jconv import primitives
from jconv.ir import tracing
from tests.libraries import import_nnx
from tests.transforms.programs import WRAPPERS, normal, ops, relative_error, with_derivative

LAX = {"conv_general_dilated"}
OURS = {primitive.name for primitive in primitives.PRIMITIVES.values()}


def layer(x, w):
    layout = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, layout, 4, precision="highest")


def operands():
    return normal(0, 2, 6, 4), normal(1, 3, 1, 4)


class ReachTest(parameterized.TestCase):
    @parameterized.parameters(*WRAPPERS)
    def test_routes_every_convolution_and_keeps_the_results(self, name):
        f = WRAPPERS[name](layer)
        want = jax.jit(with_derivative(name, f))(*operands())
        for fast in with_derivative(name, jconv.accelerate(f)), jconv.accelerate(with_derivative(name, f)):
            self.assertEmpty(ops(fast, *operands(), named=LAX))
            self.assertNotEmpty(ops(fast, *operands(), named=OURS))
            self.assertLess(relative_error(jax.jit(fast)(*operands()), want), 1e-5)

    def test_a_rewritten_gradient_keeps_the_barrier_of_a_checkpoint(self):
        gradient = with_derivative("checkpoint", jax.checkpoint(lambda x, w: jnp.sin(layer(x, w))))
        self.assertIn("optimization_barrier", jax.jit(jconv.accelerate(gradient)).lower(*operands()).as_text())

    def test_a_checkpoint_policy_saves_routed_convolutions(self):
        f = jax.checkpoint(lambda x, w: jnp.sin(layer(x, w)), policy=jax.checkpoint_policies.dots_saveable)
        forwards = ops(with_derivative("", jconv.accelerate(f)), *operands(), named={primitives.forward_p.name})
        self.assertLen(forwards, 1)

    def test_a_custom_vjp_with_integer_operands_and_results(self):
        @jax.custom_vjp
        def pick(x, index):
            return x[index], index + 1

        pick.defvjp(lambda x, i: (pick(x, i), i), lambda i, dy: (jnp.zeros(3).at[i].set(5 * dy[0]), None))
        gradient = jax.grad(jconv.accelerate(lambda x, i: pick(x, i)[0]))(jnp.ones(3), jnp.array(1))
        np.testing.assert_array_equal(gradient, [0, 5, 0])


class ArgumentsTest(parameterized.TestCase):
    def test_only_arrays_are_traced(self):
        def f(x, train, *, name):
            return {"y": x * 2 if train else x, "name": name, "none": None}

        self.assertEqual(jconv.accelerate(f)(np.float32(3), True, name="a"), {"y": 6, "name": "a", "none": None})

    def test_equal_arguments_of_other_types_trace_anew(self):
        f = jconv.accelerate(lambda x, factor: x * factor)
        self.assertEqual([f(jnp.array(1), factor).dtype for factor in (1, 1.0)], [jnp.int32, jnp.float32])

    def test_an_unhashable_argument_is_read_on_every_call(self):
        config = dataclasses.make_dataclass("Config", ["factor"])(2)
        f = jconv.accelerate(lambda x, config: x * config.factor)
        self.assertEqual(f(jnp.array(1), config), 2)
        config.factor = 3
        with self.assertWarnsRegex(UserWarning, "unhashable Config"):
            self.assertEqual(f(jnp.array(1), config), 3)

    def test_arrays_in_a_plain_object_get_a_warning(self):
        holder = type("Holder", (), {})()
        holder.itself, holder.names = vars(holder), {1: "one", "two": 2}
        fast = lambda: jconv.accelerate(lambda holder, x: 2 * x)(holder, jnp.ones(()))
        with warnings.catch_warnings(action="error", category=UserWarning):
            self.assertEqual(fast(), 2)
        holder.params = {"layers": [jnp.ones(2)]}
        with self.assertWarnsRegex(UserWarning, "the Holder among the arguments is no pytree"):
            fast()

    @parameterized.parameters(lambda layer: layer, lambda layer: layer.__call__)
    def test_a_linen_module_is_refused_only_if_it_writes_variables(self, part):
        class Network(nn.Module):
            @nn.compact
            def __call__(self, x):
                return jconv.accelerate(part(nn.Dense(1, use_bias=False)))(x)

        with self.assertRaisesRegex(TypeError, "Linen module wrote variables.*wrap model.apply"):
            Network().init(jax.random.key(0), jnp.ones(2))
        y, _ = Network().apply({"params": {"Dense_0": {"kernel": jnp.ones((2, 1))}}}, jnp.ones(2), mutable="stats")
        self.assertEqual(y, 2)

    def test_traces_once_for_each_setting_and_keeps_no_argument_alive(self):
        traces = []
        f = jconv.accelerate(lambda x: traces.append(1) or x + 1)
        x = jnp.ones(3)
        f(x), f(x + 1)
        self.assertLen(traces, 1)
        with jconv.options(deterministic=True):
            f(x)
        self.assertLen(traces, 2)
        alive = weakref.ref(x)
        del x
        gc.collect()
        self.assertIsNone(alive())

    def test_a_closed_over_tracer_is_differentiated(self):
        x, w = operands()
        got = jax.grad(lambda w: jconv.accelerate(lambda x: layer(x, w).sum())(x))(w)
        self.assertLess(relative_error(got, jax.grad(lambda w: layer(x, w).sum())(w)), 1e-5)

    def test_an_equinox_module_as_the_function(self):
        model = eqx.nn.Sequential([eqx.nn.Conv1d(2, 2, 3, key=jax.random.key(0)), eqx.nn.Lambda(jax.nn.relu)])
        x = normal(0, 2, 8)
        with jax.default_matmul_precision("highest"):
            self.assertLess(relative_error(jconv.accelerate(model)(x), model(x)), 1e-5)

    @parameterized.parameters("argument", "function", "method", "partial")
    def test_nnx_updates_survive(self, role):
        nnx = import_nnx()
        model, twin = (nnx.BatchNorm(4, rngs=nnx.Rngs(0)) for _ in range(2))
        apply = lambda model, x: model(x)
        fast = {
            "argument": functools.partial(jconv.accelerate(apply), model),
            "function": jconv.accelerate(model),
            "method": jconv.accelerate(model.__call__),
            "partial": jconv.accelerate(functools.partial(apply, model)),
        }[role]
        for seed in range(2):
            x = normal(seed, 8, 4)
            np.testing.assert_allclose(fast(x), twin(x), atol=1e-5)
            model.scale[...] += 1
            twin.scale[...] += 1
        np.testing.assert_allclose(model.mean[...], twin.mean[...], atol=1e-7)

    def test_tracing_changes_no_nnx_state_and_names_the_leaves(self):
        nnx = import_nnx()
        model = nnx.BatchNorm(4, use_bias=False, rngs=nnx.Rngs(0))
        traced = tracing.trace(lambda net, batch: net(batch["x"]), (model, {"x": normal(0, 8, 4)}))
        np.testing.assert_array_equal(model.mean[...], 0)
        want = [("batch/x", 1, False), ("net/mean", 0, True), ("net/scale", 0, False), ("net/var", 0, True)]
        self.assertEqual(traced.call.leaves(), want)

    def test_refuses_what_is_not_a_function(self):
        with self.assertRaisesRegex(TypeError, "pass the function, not its result"):
            jconv.accelerate(jnp.ones(3))


class SourceTest(absltest.TestCase):
    def test_names_the_users_line_and_not_the_librarys(self):
        line = sys._getframe().f_lineno + 3

        def f(params, x):
            return nn.Conv(2, (3,)).apply(params, x)

        params = {"params": {"kernel": jnp.ones((3, 4, 2)), "bias": jnp.ones(2)}}
        for variant in f, jconv.accelerate(f):
            (op,) = ops(variant, params, jnp.ones((1, 5, 4)), named=LAX | OURS)
            self.assertEqual(op.source, f"{__file__}:{line}")
            self.assertIn("Conv", op.scopes)

    def test_each_call_of_a_cached_jit_has_its_own_line(self):
        line = sys._getframe().f_lineno + 3

        def f(x):
            y = jnp.where(x > 0, x, x)
            return jnp.where(y > 0, y, y)

        for variant in f, jconv.accelerate(f):
            sources = [op.source for op in ops(variant, jnp.ones(3), named={"select_n"})]
            self.assertEqual(sources, [f"{__file__}:{line}", f"{__file__}:{line + 1}"])


if __name__ == "__main__":
    absltest.main()
