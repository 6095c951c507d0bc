"""Calling a frozen function: with other arguments, under transformations, and after its weights have changed."""

import functools
import gc
import weakref
from unittest import mock

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jconv
import precision
from jconv.testing import assert_close
from jconv.transforms.freeze import pipeline
from tests.transforms.freeze_test import Case, names, network, traced
from tests.transforms.programs import WRAPPERS, normal


def with_a_rule(kind, state):
    """`x @ w`, whose derivative reads `w` and weights of its own."""
    layer = lambda x: x @ state["w"]
    back = lambda dy: layer(dy) * state["back"] * state["gain"] * state["number"]
    if kind == "transpose":
        return lambda x: jax.custom_derivatives.linear_call(lambda _, x: layer(x), lambda _, dy: back(dy), (), x)
    if kind == "jvp":
        f = jax.custom_jvp(layer)
        f.defjvp(lambda primals, tangents: (f(*primals), back(*tangents)))
    else:
        f = jax.custom_vjp(layer)
        f.defvjp(lambda x: (f(x), None), lambda _, dy: (back(dy),))
    return f


class CallTest(Case):
    def test_weights_are_prepared_once(self):
        w, x, traces = normal(1, 4, 4), normal(0, 2, 4), []
        frozen = jconv.freeze(lambda x: traces.append(1) or x @ w, x)
        self.assertLen(traces, 1)
        frozen(x), frozen(x + 1), jax.jit(frozen)(x)
        self.assertLen(traces, 1)

    def test_keeps_the_weights_and_options_of_its_moment(self):
        w, bias, x = np.ones((3, 1, 4), np.float32), np.ones((1, 1, 4), np.float32), np.ones((1, 3, 4), np.float32)
        with jconv.options(algorithm="fft"):
            frozen = jconv.freeze(lambda x: jconv.conv(x, w, groups=4) + bias, x)
        w[:] = bias[:] = 0
        self.assertIn("fft", names(frozen, x))
        assert_close(frozen(x), np.full((1, 1, 4), 4), 1e-5)

    @parameterized.parameters(lambda f: f, jax.jit, precision.autocast)
    def test_never_thaws(self, wrap):
        params = {"w": jnp.eye(2), "bias": np.ones(2, np.float32), "gain": 2.0}
        looped = lambda x: lax.fori_loop(0, 1, lambda _, x: x * params["gain"], x)
        f = lambda x: looped(x @ params["w"] + params["bias"]) + np.zeros(x.shape, np.float32)
        x = jnp.ones((3, 2))
        frozen = jconv.freeze(wrap(f), x)
        params["w"], params["bias"][:], params["gain"] = 5 * jnp.eye(2), 7, 3.0
        self.enter_context(mock.patch.object(pipeline, "_KINDS_KEPT", 1))
        for use in frozen, precision.autocast(frozen), cloudpickle.loads(cloudpickle.dumps(frozen)):
            for other in jnp.full((3, 2), 1.0), jnp.ones((1, 2)), jnp.ones((5, 2)), x:
                np.testing.assert_array_equal(use(other), np.full(other.shape, 4))
        self.assertTrue(precision.verify(frozen, x, argnums=None).ok)

    def test_keeps_and_pickles_its_scalars(self):
        gain = np.array(2, np.float32)
        frozen = jconv.freeze(lambda x: jax.nn.relu(x * gain + 0.5), jnp.ones(2))
        gain[...] = 7
        for use in frozen, cloudpickle.loads(cloudpickle.dumps(frozen)):
            np.testing.assert_array_equal(use(jnp.ones(3)), 2.5)

    @parameterized.parameters("scan", "cond", "shard_map")
    def test_keeps_a_scalar_inside_control_flow(self, name):
        gain, x = np.array(2, np.float32), jnp.ones((2, 2))
        f = lambda x: WRAPPERS[name](lambda x, _: x * gain)(x, x[0])
        want, frozen = f(x).tolist(), jconv.freeze(f, x)
        gain[...] = 7
        self.assertEqual(frozen(x).tolist(), want)

    def test_keeps_the_constant_of_a_fused_activation(self):
        state, w = dict(slope=0.25), np.ones((1, 1, 2), np.float32)
        f = lambda x: jconv.conv(jax.nn.leaky_relu(x, state["slope"]), w, groups=2)
        frozen = jconv.freeze(jconv.accelerate(f), jnp.ones((1, 3, 2)))
        state["slope"] = 0.75
        np.testing.assert_array_equal(frozen(-jnp.ones((2, 3, 2))), -0.25)

    @parameterized.parameters(
        ("jvp", "plain", lambda f: f),
        ("jvp", "scan", precision.autocast),
        ("vjp", "plain", precision.autocast),
        ("vjp", "checkpoint", lambda f: f),
        ("vjp", "shard_map", jax.jit),
        ("transpose", "cond", lambda f: f),
    )
    def test_keeps_the_weights_of_a_rule(self, kind, name, wrap):
        def derivatives(f, x):
            slope = jax.grad(lambda x: (f(x) ** 2).sum())
            if kind == "transpose":  # JAX has no second derivative of one that closes over arrays.
                return jax.jit(slope)(x)
            return jax.jit(lambda x: (slope(x), jax.grad(lambda x: slope(x).sum())(x)))(x)

        def make():
            state = dict(w=2 * jnp.eye(2), back=np.float32([1, 3]), gain=np.array(2, np.float32), number=0.25)
            layer = with_a_rule(kind, state)
            return state, lambda x: WRAPPERS[name](lambda x, _: layer(x))(x, x[0])

        (state, f), (_, unchanged) = make(), make()
        frozen = jconv.freeze(wrap(f), jnp.ones((2, 2)))
        state["w"], state["back"][:], state["gain"][...], state["number"] = 5 * jnp.eye(2), 7, 9, 0.75
        for x in jnp.ones((2, 2)), jnp.ones((4, 2)):
            np.testing.assert_array_equal(derivatives(frozen, x), derivatives(unchanged, x))

    def test_a_rule_that_refuses_does_so_only_when_it_is_used(self):
        f = jax.custom_jvp(jnp.sin)
        f.defjvp(mock.Mock(side_effect=NotImplementedError("no slope"), __name__="rule"))
        frozen = jconv.freeze(f, jnp.zeros(()))
        self.assertEqual(frozen(jnp.zeros(())), 0)
        with self.assertRaisesRegex(NotImplementedError, "no slope"):
            jax.grad(frozen)(jnp.zeros(()))

    def test_a_rule_is_differentiated_by_either_argument(self):
        f = jax.custom_jvp(jnp.multiply)
        f.defjvps(lambda dx, _, x, y: 3 * dx, lambda dy, _, x, y: 5 * dy)
        frozen = jconv.freeze(f, x := jnp.ones(()), x)
        self.assertEqual([jax.grad(frozen, i)(x, x) for i in (0, 1)], [3, 5])

    def test_a_function_that_has_changed_in_kind_is_not_frozen_again(self):
        layers = [2 * jnp.eye(2)]
        frozen = jconv.freeze(lambda x: functools.reduce(jnp.matmul, layers, x), jnp.ones((3, 2)))
        layers[:] = [jnp.eye(2), 3 * jnp.eye(2)]
        np.testing.assert_array_equal(frozen(jnp.ones((3, 2))), np.full((3, 2), 2))
        with self.assertRaisesRegex(ValueError, "f has changed since it was frozen.*call freeze again"):
            frozen(jnp.ones((4, 2)))

    @parameterized.parameters(
        lambda state: state.update(a=state["b"], b=state["a"]),
        lambda state: state.update(dict.fromkeys("ab", jnp.zeros(2))),
        lambda state: state.update(a=jax.jit(jnp.negative, donate_argnums=0)(state["a"])),
    )
    def test_weights_may_be_swapped_tied_or_donated(self, change):
        state = dict(a=jnp.array([3.0, 3.0]), b=jnp.array([5.0, 5.0]))
        frozen = jconv.freeze(lambda x: (x + state["a"]) * state["b"], jnp.ones(2))
        change(state)
        for x in jnp.ones(2), jnp.ones((3, 2)):
            np.testing.assert_array_equal(frozen(x), 20)

    @parameterized.parameters(({"activation": jnp.cos},), ({"axis": 1},), ({"w": np.ones(1, np.float32)},))
    def test_a_change_that_is_not_of_values_is_refused(self, change):
        state = dict(activation=jnp.sin, axis=0, w=np.ones(2, np.float32))
        frozen = jconv.freeze(lambda x: state["activation"](x * state["w"]).sum(state["axis"]), jnp.ones((2, 2)))
        state.update(change)
        with self.assertRaisesRegex(ValueError, "f has changed since it was frozen"):
            frozen(jnp.ones((3, 2)))

    @parameterized.parameters(
        lambda x, n: lax.fori_loop(0, n, lambda _, x: 2 * x, x),
        lambda x, n: x.at[jnp.array([0, 9])].get(mode="fill", fill_value=n / 2),
        lambda x, n: pl.pallas_call(
            lambda x, y: y.set(x[...] * n), jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True
        )(x),
    )
    def test_a_number_that_is_no_operand_cannot_change_unseen(self, f):
        state, x = dict(n=2), jnp.ones(3)
        frozen = jconv.freeze(lambda x: f(x, state["n"]), jnp.ones(2))
        np.testing.assert_array_equal(frozen(x), f(x, 2))
        state["n"] = 3
        with self.assertRaisesRegex(ValueError, "f has changed since it was frozen"):
            frozen(jnp.ones(4))

    def test_what_f_closes_over_goes_with_it(self):
        def use(w):
            frozen = jconv.freeze(precision.autocast(lambda x: x @ w * 2), w)
            frozen(w), frozen(w[:1])
            return weakref.ref(w)

        held = use(jnp.ones((4, 4)))
        gc.collect()
        self.assertIsNone(held())

    @parameterized.parameters(
        (jax.debug_nans, True), (jax.debug_infs, True), (jax.transfer_guard, "disallow"), (jax.disable_jit, True)
    )
    def test_debugging_modes_see_only_the_call(self, mode, setting):
        w, s, inputs = np.ones((3, 3), np.float32), np.float32([0, 1, 2]), (jnp.ones((2, 3)), jnp.ones((4, 3)))
        f = lambda x: jnp.tanh(x @ w / s) + jax.nn.softmax(x + jnp.log(s))
        with mode(setting):
            frozen = jconv.freeze(f, inputs[0])
            results = list(map(frozen, inputs))
        for x, y in zip(inputs, results):
            assert_close(y, f(x), 1e-6)

    def test_other_shapes_and_arguments_that_are_not_arrays(self):
        w = normal(1, 4, 4)
        f = lambda batch, mode: {"y": batch["x"] @ w * 2, "mode": mode}
        frozen, x = jconv.freeze(f, {"x": normal(0, 2, 4)}, "eval"), normal(0, 5, 4)
        assert_close(frozen({"x": x}, mode="test")["y"], 2 * x @ w, 1e-5)
        self.assertEqual(frozen({"x": x}, "eval")["mode"], "eval")

    def test_effects_and_named_axes_stay(self):
        counter, x = jax.new_ref(jnp.zeros(())), normal(0, 3, 4)

        def count(x):
            counter[...] += 1
            return x * counter[...]

        frozen = jconv.freeze(count, x)
        for calls in 1, 2:
            assert_close(frozen(x), calls * x, 1e-6)
        indexed = lambda x: jconv.freeze(lambda x: x + lax.axis_index("i"), x)(x)
        assert_close(jax.vmap(indexed, axis_name="i")(x), x + np.arange(3)[:, None], 1e-6)

    def test_export_with_a_symbolic_batch(self):
        f, x = network("one block"), normal(0, 3, 8, 8, 3)
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8, 8, 3"), jnp.float32)
        frozen = jax.jit(jconv.freeze(precision.autocast(f), shape))
        exported = jax.export.export(frozen, platforms=[self.platform])(shape)
        self.assertNotIn("rsqrt", exported.mlir_module())
        assert_close(exported.call(x), jax.jit(f)(x), 2e-3)

    def test_export_of_a_kernel_for_an_absent_card(self):
        w, x = normal(1, 3, 3, 1, 8), normal(0, 2, 8, 8, 8)
        frozen = jconv.freeze(lambda x: jconv.conv(x, w, groups=8, algorithm="pallas_rows") * 2, x)
        self.assertIn("mosaic_gpu", jax.jit(frozen).trace(x).lower(lowering_platforms=("cuda",)).as_text())

    def test_a_sharded_batch(self):
        if jax.device_count() < 2:
            self.skipTest("needs two devices")
        f, x = network("one block"), normal(0, 4, 8, 8, 3)
        want = jax.jit(f)(x)
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices()[:2])):
            x = jax.device_put(x, P("data"))
            assert_close(jconv.freeze(f, x)(x), want, 1e-5)
            mapped = jax.shard_map(jconv.freeze(f, x), out_specs=P("data"))
            assert_close(jax.jit(mapped)(x), want, 1e-5)

    def test_a_mesh_that_was_set_once_does_not_stick(self):
        f, x = network("one block"), np.asarray(normal(0, 4, 8, 8, 3))
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])):
            frozen = jconv.freeze(f, x)
        assert_close(frozen(x), jax.jit(f)(x), 1e-5)

    def test_a_split_batch_in_half_keeps_no_constant_as_large_as_an_activation(self):
        (w, bias), x = (normal(0, 3, 8), normal(1, 8)), normal(2, 64, 3)
        mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
        f, split = lambda x: jnp.tanh(x @ w + bias) @ w.T, jax.device_put(x, jax.NamedSharding(mesh, P("data")))
        frozen = jconv.freeze(precision.autocast(f), split)
        assert_close(frozen(split), f(x), 2e-3)
        constants = [v for op in traced(frozen, split).walk() for v in op.inputs if v.constant is not None]
        self.assertLessEqual(max(value.aval.size for value in constants), w.size)

    def test_a_result_in_place_of_a_function(self):
        with self.assertRaisesRegex(TypeError, "pass the function, not its result"):
            jconv.freeze(jnp.ones(3))


if __name__ == "__main__":
    absltest.main()
