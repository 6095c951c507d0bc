import inspect
import pickle
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized

import jconv
import precision
from precision import health
from tests.libraries import import_nnx
from tests.transforms.programs import WRAPPERS, normal

I = np.eye(2, dtype=np.float32)  # noqa: E741
X = np.array([[3, -16]], np.float32)


def scale_invariant(params, x):
    h = x @ params["w"]  # overflows
    return jnp.square(jax.nn.standardize(h) - x).mean()


def two_layers(params, x):
    return ((x @ params["stem"]) @ params["head"]).sum()


def skipping(count, **settings):
    return precision.LossScale(**settings)._replace(skipped=jnp.int32(count))


class HealthTest(parameterized.TestCase):
    def test_names_the_layer_with_the_least_headroom(self):
        monitor = precision.Monitor(precision.autocast(two_layers), every=10)
        found = monitor(20, precision.LossScale(), {"stem": 4 * I, "head": I / 8}, X)
        self.assertEqual((found.headroom, found.layer), (65504 / 64, "params/stem"))
        self.assertStartsWith(found.source, __file__)
        layers = {"headroom/params/stem": 65504 / 64, "headroom/params/head": 65504 / 8}
        self.assertEqual(found.scalars(), {"headroom": 65504 / 64, "loss_scale": 2**15, "skipped": 0, **layers})
        self.assertRegex(str(found), r"(?s)^Step 20: headroom 1.02e\+03 at .*\nparams/stem .* 64 .*\nparams/head")

    @parameterized.named_parameters(("result", 1000 * I, 16 * X), ("weight", 2e4 * I, X / 1e3), ("past", 1e5 * I, X))
    def test_warns_under_four(self, stem, x):
        with self.assertWarnsRegex(precision.HeadroomWarning, "on step 0.* in params/stem") as caught:
            found = precision.Monitor(two_layers)(0, None, {"stem": stem, "head": I / 1e3}, x)
        self.assertAlmostEqual(found.headroom, 65504 / max(abs(x @ stem).max(), stem.max()), places=5)
        self.assertEqual(caught.filename, __file__)

    def test_what_is_pinned_or_in_bfloat16_has_room(self):
        args = {"stem": 1e5 * I, "head": I}, X
        with warnings.catch_warnings(action="error"):
            self.assertGreater(precision.Monitor(two_layers, dtype="bfloat16")(0, None, *args).headroom, 1e30)
            pinned = precision.Monitor(two_layers, policy=precision.Policy(keep="*"))(0, None, *args)
        self.assertEqual((pinned.headroom, str(pinned)), (np.inf, "Step 0: no op is in half."))

    @parameterized.parameters("scan", "while", "cond", "shard_map", "custom_vjp")
    @pytest.mark.every_jax
    def test_sees_inside(self, name):
        layer = WRAPPERS[name](lambda x, w: x @ w)
        found = precision.Monitor(lambda w, x: layer(x, w).sum())(0, None, 2 * I, X)
        self.assertEqual(found.headroom, 65504 / (64 if name in ("scan", "while") else 32))

    def test_a_model_cast_by_hand_is_measured_and_its_mask_is_not(self):
        def f(w, x):
            h = x.astype(jnp.float16) @ w.astype(jnp.float16)
            return jax.nn.softmax(jnp.where(np.array([False, True]), h, jnp.finfo(h.dtype).min))

        self.assertEqual(precision.Monitor(f)(0, None, 2 * I, X).headroom, 65504 / 32)

    @parameterized.parameters("float32", "float16")
    def test_a_mask_that_is_an_argument_neither_warns_nor_hides(self, dtype):
        def f(w, x, bias):
            scores = x.astype(dtype) @ w.astype(dtype) + bias.astype(dtype)
            return jnp.maximum(scores + scores, 0) / 8 @ I

        monitor = precision.Monitor(f)
        found = [monitor(0, None, -I, X, np.float32([mask, 0])).headroom for mask in (0, -3e4, -np.inf)]
        self.assertEqual(found, [65504 / 32] * 3)

    @parameterized.named_parameters(
        ("a_negative_sum", lambda w, x: (x @ w + w[0, 1] + x @ w) / 8 @ I, 1024 * I, 32768),
        ("after_a_clip", lambda w, x: jnp.clip(x @ w, -6e4, 6e4) * 32 / 8 @ I, 64 * I, 32768),
        ("a_rounded_filter", lambda w, x: jconv.conv(x[None] / 1e3, w[None], compute_dtype="float16"), 1e5 * I, 1e5),
    )
    def test_no_large_value_hides(self, f, w, largest):
        with self.assertWarns(precision.HeadroomWarning):
            self.assertEqual(precision.Monitor(f)(0, None, w, X).headroom, 65504 / largest)

    def test_nnx_state_does_not_change(self):
        nnx = import_nnx()
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
        found = precision.Monitor(lambda model, x: model(x).sum())(0, None, model, normal(0, 4, 2))
        self.assertIn("headroom/model/layers/0/kernel", found.scalars())
        np.testing.assert_array_equal(model.layers[1].mean[...], 0)

    def test_compiles_once_and_takes_sharded_arguments(self):
        mesh = jax.sharding.Mesh(jax.devices(), ("data",))
        x = jax.device_put(np.tile(X, (mesh.size, 1)), jax.NamedSharding(mesh, jax.P("data")))
        monitor, scale, weights = precision.Monitor(two_layers, every=2), precision.LossScale(), jnp.asarray(I)
        params = [{"stem": gain * weights, "head": weights} for gain in (1, 2, 3, 4, 5)]
        with mock.patch.object(health, "_sizes", wraps=health._sizes) as traced, jax.transfer_guard("disallow"):
            found = [monitor(step, scale, params[step], x) for step in range(5)]
        self.assertEqual([each and each.headroom for each in found], [65504 / 16, None, 65504 / 48, None, 65504 / 80])
        self.assertEqual(traced.call_count, 3)


class StallTest(parameterized.TestCase):
    def test_a_run_whose_weights_outgrow_float16_warns_and_then_names_the_line(self):
        optimizer = precision.skip_nonfinite(optax.sgd(0.01))
        grad_fn = precision.value_and_grad(precision.autocast(scale_invariant))

        @jax.jit(donate_argnums=(0, 1))
        def train(params, scale, x):
            _, grads, scale = grad_fn(scale, params, x)
            return optax.apply_updates(params, optimizer.update(grads, optimizer.init(params))[0]), scale

        params, scale, x = {"w": normal(0, 8, 8)}, precision.LossScale(256), normal(1, 16, 8)
        monitor = precision.Monitor(scale_invariant, every=100, patience=20)
        with self.assertWarns(precision.HeadroomWarning), self.assertRaises(precision.StalledError) as caught:
            for step in range(200):
                params, scale = train({"w": params["w"] * 2e4} if step == 30 else params, scale, x)
                monitor(step, jax.block_until_ready(scale), params, x)
        self.assertEqual(step, 49)
        (fault, *_) = caught.exception.report.faults
        line = inspect.getsourcelines(scale_invariant)[1] + 1
        self.assertEqual((fault.kind, fault.source, fault.layer), ("overflow", f"{__file__}:{line}", "params/w"))
        self.assertIn(f"monitor_test.py:{line}", str(caught.exception))
        self.assertEqual(pickle.loads(pickle.dumps(caught.exception)).report, caught.exception.report)

    def test_ordinary_steps_read_nothing_that_is_not_ready(self):
        monitor, args = precision.Monitor(two_layers, patience=5), ({"stem": I, "head": I}, X)
        scale, array_type = skipping(9), type(jnp.int32(0))
        with mock.patch.object(array_type, "is_ready", return_value=False), mock.patch("jax.device_get") as read:
            self.assertEqual([monitor(step, scale, *args) for step in range(1, 9)], [None] * 8)
        read.assert_not_called()
        # The host stays ahead of the device, so only an earlier step's count is ever there.
        is_ready = lambda array: array is not scale.skipped
        with (
            mock.patch.object(array_type, "is_ready", is_ready),
            self.assertRaisesRegex(precision.StalledError, "9 steps in a row.*These arguments pass"),
        ):
            monitor(9, scale, *args)

    def test_a_counter_on_the_device_is_read_once(self):
        monitor, args = precision.Monitor(two_layers, every=4), ({"stem": I, "head": I}, X)
        found = [monitor(jnp.int32(step), None, *args) for step in range(3, 9)]
        self.assertEqual([each.step for each in found if each], [4, 8])

    def test_a_fixed_scale_may_be_the_cause(self):
        scale = jax.block_until_ready(skipping(50, initial=2**20, period=None))  # A monitor does not wait for it.
        with self.assertRaises(precision.StalledError) as caught:
            precision.Monitor(two_layers)(1, scale, {"stem": I, "head": I}, X)
        self.assertIn("Lower the loss scale", caught.exception.report.faults[0].remedy)

    @parameterized.parameters(
        (dict(every=0), ValueError, "every must be a positive number of steps"),
        (dict(patience=2.5), ValueError, "patience must be"),
        (dict(train=True), TypeError, r"functools.partial\(f, train=...\)"),
        (dict(rtol=-1), ValueError, "rtol must be"),
        (dict(dtype="int8"), ValueError, "dtype must be"),
    )
    def test_bad_keywords_are_refused_at_the_start(self, keywords, error, message):
        with self.assertRaisesRegex(error, message):
            precision.Monitor(two_layers, **keywords)

    def test_bad_calls(self):
        monitor, args = precision.Monitor(two_layers), ({"stem": I, "head": I}, X)
        with self.assertRaisesRegex(TypeError, "scale must be a LossScale"):
            monitor(0, *args)
        with self.assertRaisesRegex(TypeError, "outside jit"):
            jax.jit(lambda scale: monitor(1, scale, *args))(precision.LossScale())


if __name__ == "__main__":
    absltest.main()
