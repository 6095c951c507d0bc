"""Every family under `vmap`, `autocast`, `jax.export`, tuning and `deterministic=True`."""

import dataclasses
import functools
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
import precision
from jconv import testing
from tests import cases
from tests.ops import checks
from tests.ops.checks import arrays


@dataclasses.dataclass(frozen=True)
class Family:
    name: str
    shapes: dict
    keywords: dict
    batched: tuple = ("x",)  # The operands whose first axis is the batch.

    def __call__(self, operands):
        y = getattr(jconv, self.name)(**operands, **self.keywords)
        return y[0] if self.name == "causal_conv1d" else y

    def reference(self, operands):
        return getattr(testing, self.name)(**operands, **self.keywords)

    def operands(self, seed=0):
        return arrays(seed, **self.shapes, bias=(4,))

    def gradients(self, operands):
        return jax.grad(lambda operands: (self(operands) ** 2).sum())(operands)


X = (3, 6, 4)
FAMILIES = [
    Family("fused_conv", dict(x=X, w=(3, 1, 4), input_scale=(4,)), dict(groups=4, activation="silu")),
    Family("conv_transpose", dict(x=X, w=(3, 2, 4)), dict(stride=2, groups=2)),
    Family("causal_conv1d", dict(x=X, w=(3, 4), state=(3, 2, 4)), {}, ("x", "state")),
    Family("masked_conv", dict(x=X, w=(3, 4, 4)), dict(mask=np.array([1, 0, 0, 1]))),
    Family("per_sample_conv", dict(x=X, w=(3, 2, 4, 4)), {}, ("x", "w")),
    Family("local_share_conv", dict(x=X, w=(2, 3, 4, 4)), {}),
    Family("deform_conv", dict(x=X, w=(2, 4, 4), offset=(3, 5, 4), mask=(3, 5, 4)), {}, ("x", "offset", "mask")),
]


def some_families(seed):
    return parameterized.named_parameters((family.name, family) for family in cases.sample(FAMILIES, 3, seed))


def reloaded(f, *likes):
    return jax.export.deserialize(jax.export.export(jax.jit(f))(*likes).serialize()).call


class TransformsTestCase(checks.VariantTestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_matmul_precision("highest"))


class FamiliesTest(TransformsTestCase):
    @some_families(seed=0)
    def test_vmap_over_each_operand(self, family):
        shared, other = family.operands(), family.operands(1)
        over = lambda name, both: jax.vmap(lambda one: family({**shared, name: one}))(both)
        stacked = {name: np.stack([shared[name], other[name]]) for name in shared}
        results = jax.jit(lambda stacked: {name: over(name, both) for name, both in stacked.items()})(stacked)
        for name, y in results.items():
            self.assert_close(y, [family.reference({**shared, name: one}) for one in stacked[name]], name)

    @some_families(seed=1)
    def test_autocast_convolves_in_half_and_keeps_the_gradients(self, family):
        operands = family.operands()
        (row,) = [row for row in precision.explain(family.__call__, operands) if row.op.startswith("jconv")]
        self.assertEqual(jnp.dtype(row.compute_dtype), jnp.float16)
        fast = jax.jit(precision.autocast(lambda operands: (family(operands), family.gradients(operands))))
        y, grads = fast(operands)
        self.assert_close(y, family.reference(operands), "y", 2e-3)
        for name, want in jax.jit(family.gradients)(operands).items():
            self.assert_close(grads[name], want, name, 2e-3)

    @some_families(seed=2)
    def test_export_for_any_batch(self, family):
        operands, (n,) = family.operands(), jax.export.symbolic_shape("n")
        likes = {
            name: jax.ShapeDtypeStruct((n, *a.shape[1:]) if name in family.batched else a.shape, a.dtype)
            for name, a in operands.items()
        }
        self.assert_close(reloaded(family.__call__, likes)(operands), family.reference(operands))

    @some_families(seed=3)
    def test_strict_promotion_is_for_the_users_arithmetic(self, family):
        half = dataclasses.replace(family, keywords=family.keywords | {"compute_dtype": "float16"})
        want = jax.jit(half.gradients)(family.operands())
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            got = jax.jit(half.gradients)(family.operands())
        jax.tree.map(self.assert_close, got, want)

    @some_families(seed=4)
    def test_an_empty_batch(self, family):
        operands = {name: a[:0] if name in family.batched else a for name, a in family.operands().items()}
        for name, grad in jax.jit(family.gradients)(operands).items():
            np.testing.assert_array_equal(grad, np.zeros_like(operands[name]), name, strict=True)

    @some_families(seed=5)
    def test_tuning_keeps_the_result(self, family):
        operands = family.operands()
        with jconv.options(tuning="profile", cache_dir=self.enter_context(tempfile.TemporaryDirectory())):
            self.assert_close(jax.jit(family.__call__)(operands), family.reference(operands))


@absltest.skipUnless(jax.device_count() >= 3, "needs three devices")
class ShardedBatchTest(TransformsTestCase):
    @parameterized.named_parameters(
        *((family.name, family) for family in cases.sample(FAMILIES, 3, seed=7)),
        ("no_state", Family("causal_conv1d", dict(x=X, w=(3, 4)), {})),
        ("two_axes_of_regions", Family("local_share_conv", dict(x=(3, 6, 6, 2), w=(2, 2, 3, 3, 2, 4)), {})),
        ("repeated_edges", Family("conv", dict(x=X, w=(3, 4, 4)), dict(padding=2, padding_mode="replicate"))),
    )
    def test_explicitly_split_in_x_alone_or_in_all(self, family):
        operands = family.operands()
        want = jax.jit(family.gradients)(operands)
        for split in {("x",), family.batched}:
            with self.mesh():
                placed = jax.device_put(operands, {n: jax.P("batch") if n in split else jax.P() for n in operands})
                y, grads = jax.jit(lambda operands: (family(operands), family.gradients(operands)))(placed)
            self.assertEqual(y.sharding.spec[0], "batch")
            self.assert_close(y, family.reference(operands))
            jax.tree.map(self.assert_close, grads, want)

    def test_segment_ids(self):
        (x, w), ids = arrays(x=X, w=(3, 4)).values(), np.arange(18).reshape(3, 6) // 4
        with self.mesh():
            split_x, split_ids = jax.device_put((x, ids), jax.P("batch"))
            y, _ = jax.jit(jconv.causal_conv1d)(split_x, w, segment_ids=split_ids)
        self.assert_close(y, testing.causal_conv1d(x, w, segment_ids=ids))

    def mesh(self):
        return jax.set_mesh(jax.make_mesh((3,), ("batch",), (jax.sharding.AxisType.Explicit,)))


class DeterministicTest(TransformsTestCase):
    @some_families(seed=6)
    @absltest.skipUnless(cases.ON_GPU, "only a GPU sums with atomics")
    def test_reruns_are_bit_equal(self, family):
        repeated = lambda name, a: np.concatenate([a * s for s in cases.random(64)]) if name in family.batched else a
        self.assert_repeats(family.gradients, {name: repeated(name, a) for name, a in family.operands().items()})

    @absltest.skipUnless(cases.ON_GPU, "only a GPU sums with atomics")
    def test_many_offsets_for_one_image(self):
        x, w, offsets = arrays(x=(1, 16, 16, 8), w=(3, 3, 8, 8), offsets=(16, 1, 14, 14, 18)).values()
        loss = lambda x: (jax.vmap(lambda offset: jconv.deform_conv(x, w, offset))(3 * offsets) ** 2).sum()
        self.assert_repeats(jax.grad(loss), x)

    def assert_repeats(self, f, operands):
        with jconv.options(deterministic=True):
            first, *others = map(jax.jit(f), [operands] * 5)
        jax.tree.map(self.assert_close, first, jax.jit(f)(operands))
        for other in others:
            jax.tree.map(np.testing.assert_array_equal, other, first)


class QuantizedTest(TransformsTestCase):
    def chain(self, dtype):
        """Two layers and an input. `quantized_test` checks what such layers compute."""
        x, w = (jconv.quantize(a, dtype=dtype) for a in arrays(x=(2, 6, 4), w=(3, 4, 4)).values())
        layer = functools.partial(jconv.quantized_conv, w=w, bias=cases.random(4), padding="SAME", activation="relu")
        step = float(x.scale)
        return lambda x: layer(layer(x, out_scale=3 * step), out_scale=9 * step), x

    def assert_same(self, got, want):
        self.assertIsInstance(got, jconv.Quantized)
        jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), got, want)

    @parameterized.parameters("int8", "int4")
    def test_export_keeps_values_dtypes_and_scales(self, dtype):
        layers, x = self.chain(dtype)
        self.assert_same(reloaded(layers, x)(x), jax.jit(layers)(x))

    def test_export_after_freeze(self):
        layers, x = self.chain("int4")
        self.assert_same(reloaded(jconv.freeze(layers, x), x)(x), jax.jit(layers)(x))

    def test_autocast_changes_no_bit(self):
        layers, x = self.chain("int8")
        self.assert_same(jax.jit(precision.autocast(layers))(x), jax.jit(layers)(x))

    def test_vmap_over_samples_with_their_own_scales(self):
        layers, x = self.chain("int8")
        scales = x.scale * np.float32([1, 0.5])
        got = jax.jit(jax.vmap(layers, (jconv.Quantized(0, 0, None),)))(x._replace(scale=scales))
        for i, scale in enumerate(scales):
            self.assert_values(got.values[i], jax.jit(layers)(jconv.Quantized(x.values[i], scale)).values)


if __name__ == "__main__":
    absltest.main()
