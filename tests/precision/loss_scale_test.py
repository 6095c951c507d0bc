import copy
import pickle
import tempfile

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized

from precision import LossScale

GOOD, BAD = np.float32(1), np.float32("nan")


def run(scale, grads):
    """The final state, and the state after each step."""
    return jax.lax.scan(lambda scale, grad: (scale.update(grad),) * 2, scale, jnp.array(grads))


class ScheduleTest(parameterized.TestCase):
    def test_halves_on_a_bad_step_and_doubles_after_a_period(self):
        _, steps = run(LossScale(16, period=3), [GOOD, GOOD, BAD, BAD, GOOD, GOOD, GOOD, GOOD])
        self.assertEqual(steps.value.tolist(), [16, 16, 8, 4, 4, 4, 8, 8])
        self.assertEqual(steps.skipped.tolist(), [0, 0, 1, 2, 0, 0, 0, 0])
        self.assertEqual(steps.finite.tolist(), [True, True, False, False, True, True, True, True])

    def test_a_fixed_scale_still_reports_bad_steps(self):
        _, steps = run(LossScale(16, period=None), [BAD] * 10 + [GOOD] * 20)
        self.assertEqual(set(steps.value.tolist()), {16})
        self.assertEqual(int(steps.skipped[9]), 10)

    def test_stays_within_its_bounds(self):
        _, steps = run(LossScale(4, period=1, minimum=1, maximum=8), [GOOD] * 3 + [BAD] * 5)
        self.assertEqual(steps.value.tolist(), [8, 8, 8, 4, 2, 1, 1, 1])

    @parameterized.parameters(8, 30, 5000)
    def test_recovers_soon_after_a_run_of_bad_batches(self, length):
        final, steps = run(LossScale(), [BAD] * length + [GOOD] * 50)
        self.assertGreater(steps.value.min(), 0)
        self.assertEqual(final.value, 2**15)

    def test_recovers_after_a_run_of_empty_batches(self):
        final, _ = run(LossScale(period=1), [0.0] * 500 + [BAD] * 9)
        self.assertEqual(final.value, 2**15)

    def test_an_overflow_ends_the_climb(self):
        def step(scale, _):
            scale = scale.update(jnp.where(scale.value > 4, BAD, GOOD))
            return scale, scale.finite

        final, finite = jax.lax.scan(step, LossScale(), length=200)
        self.assertEqual(final.value, 4)
        self.assertEqual(int((~finite).sum()), 13 + 1)

    @parameterized.parameters(
        (dict(initial=0), "initial must be a positive number"),
        (dict(initial=float("inf")), "initial must be a positive number"),
        (dict(minimum=0), "minimum must be a positive number"),
        (dict(maximum=8), "must lie between"),
        (dict(period=0), "or None for a fixed scale"),
        (dict(period=2.5), "or None for a fixed scale"),
        (dict(inital=4), "takes initial, period, minimum and maximum, but got inital"),
    )
    def test_bad_settings(self, settings, message):
        with self.assertRaisesRegex((ValueError, TypeError), message):
            LossScale(**settings)


class TreeTest(absltest.TestCase):
    def test_one_infinity_is_found_in_a_leaf_of_any_size(self):
        grads = [np.ones(shape, "float32") for shape in [(), (7,), (7,), (2**15,), (3, 64, 128), (3, 64, 128)]]
        is_finite = jax.jit(lambda grads: LossScale().update(grads).finite)
        self.assertTrue(is_finite(grads))
        for leaf in grads:
            leaf.flat[-1] = np.inf
            self.assertFalse(is_finite(grads))
            leaf.flat[-1] = 1

    def test_split_gradients_are_not_gathered(self):
        mesh = jax.sharding.Mesh(jax.devices("cpu"), ("data",))
        grads = jax.device_put([np.ones(512), np.ones((512, 64))], jax.NamedSharding(mesh, jax.P("data")))
        self.assertNotIn(
            "all-gather", jax.jit(lambda grads: LossScale().update(grads)).lower(grads).compile().as_text()
        )

    def test_a_flag_is_not_taken_for_finite_gradients(self):
        for flag in False, jnp.array(False):
            with self.assertRaisesRegex(TypeError, "the gradients themselves, not a flag"):
                LossScale().update(flag)

    def test_a_half_loss_is_scaled_in_float32(self):
        self.assertEqual(LossScale().scale(jnp.float16(1000)), 1000 * 2**15)

    def test_unscale_keeps_dtypes_and_other_leaves(self):
        grads = LossScale(2**17).unscale({"half": jnp.float16(2**15), "count": jnp.int32(3), "none": None})
        chex.assert_trees_all_equal(grads, {"half": jnp.float16(0.25), "count": jnp.int32(3), "none": None})
        self.assertEqual(grads["half"].dtype, jnp.float16)

    def test_select_takes_any_leaves(self):
        old = {"w": jnp.zeros(2), "key": jax.random.key(0), "step": 0, "activation": jax.nn.relu}
        new = {"w": jnp.full(2, jnp.nan), "key": jax.random.key(1), "step": 1, "activation": jax.nn.relu}
        kept = LossScale().update(BAD).select(new, old)
        self.assertEqual((kept["w"].tolist(), kept["key"], kept["step"]), ([0, 0], old["key"], 0))
        self.assertIs(kept["activation"], jax.nn.relu)
        self.assertEqual(LossScale().update(GOOD).select(new, old)["step"], 1)

    def test_select_under_jit_vmap_and_a_mesh(self):
        scales = jax.vmap(LossScale().update)(jnp.array([GOOD, BAD]))
        with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])):
            ones = [jax.device_put(np.ones(s, "float32"), jax.P("data")) for s in ((4,), (2, 3), (2, 2**16))]
            picked = jax.jit(jax.vmap(lambda scale, a: scale.select([-x for x in a], a), (0, None)))
            for got, leaf in zip(picked(jax.device_put(scales, jax.P()), ones), ones):
                np.testing.assert_array_equal(got, np.stack([-leaf, leaf]))


class StorageTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.scale = LossScale(64, period=7, minimum=2).update(BAD)

    def check(self, restored):
        self.assertIsInstance(restored, LossScale)
        chex.assert_trees_all_equal(restored, self.scale)
        chex.assert_trees_all_equal(restored.update(BAD), self.scale.update(BAD))

    def test_flax_serialization(self):
        self.check(flax.serialization.from_bytes(LossScale(), flax.serialization.to_bytes(self.scale)))

    def test_a_stored_state_still_loads(self):
        stored = dict(
            value=32.0, finite=False, skipped=1, streak=0, regain=64.0, period=7, minimum=2.0, maximum=2.0**24
        )
        self.check(flax.serialization.from_state_dict(LossScale(), jax.tree.map(jnp.asarray, stored)))

    def test_orbax(self):
        with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(f"{folder}/state", {"scale": self.scale})
            checkpointer.wait_until_finished()
            self.check(checkpointer.restore(f"{folder}/state", {"scale": LossScale()})["scale"])

    def test_export(self):
        start = LossScale(64, period=7, minimum=2)
        exported = jax.export.export(jax.jit(LossScale.update))(start, BAD)
        self.check(jax.export.deserialize(exported.serialize()).call(start, BAD))

    def test_pickle_and_copy(self):
        self.check(pickle.loads(pickle.dumps(self.scale)))
        self.check(copy.deepcopy(self.scale))


if __name__ == "__main__":
    absltest.main()
