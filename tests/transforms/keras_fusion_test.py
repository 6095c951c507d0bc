"""Keras's ways to write a network: a pad of its own before a layer, and a variance that takes a second pass."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax

import jconv
import precision
from benchmarks import models
from jconv import compat
from jconv.testing import assert_close
from tests import libraries
from tests.transforms.fusions import C, FusionTestCase, fused, operands, results, unpacked, walk
from tests.transforms.programs import normal

keras = libraries.require("keras")  # Only now has `tests` chosen its back end.

_NONE = (0, 0, 0)
_EDGES = (_NONE, (0, 1, 0), (2, 1, 0), _NONE)


def strided(x, w, padding="VALID"):
    groups = x.shape[-1] // w.shape[2]
    return lax.conv_general_dilated(x, w, (2, 2), padding, None, None, ("NHWC", "HWIO", "NHWC"), groups)


in_float32 = functools.partial(jconv.conv, groups=C, compute_dtype="float32")


def names(f, *args):
    return collections.Counter(op.name for op in walk(f, *args))


class PaddingTest(FusionTestCase):
    def test_zeros_after_an_activation_become_the_layers_padding(self):
        f = unpacked(lambda x, w, s, b: strided(lax.pad(jax.nn.silu(x * s + b), 0.0, _EDGES), w, ((1, 0), (0, 1))))
        self.assert_fuses(f, operands(), into="input_scale input_bias silu conv")
        self.assertNotIn("pad", names(jconv.accelerate(f), operands()))

    def test_a_dense_layer_takes_them_too(self):
        f = unpacked(lambda x, w, v: strided(jnp.pad(x, [edges[:2] for edges in _EDGES]), v * w))
        self.assert_fuses(f, operands(), into=[])
        self.assertNotIn("pad", names(jconv.accelerate(f), operands()))

    def test_across_the_axis_that_equinox_adds_to_each_image(self):
        layer = libraries.require("equinox").nn.Conv2d(5, 5, 3, 2, groups=5, use_bias=False, key=jax.random.key(0))
        f = jax.vmap(lambda x: layer(jnp.pad(jax.nn.silu(x), ((0, 0), (0, 1), (2, 1)))))
        self.assert_fuses(f, operands()["x"], into="silu conv")
        self.assertNotIn("pad", names(jconv.accelerate(f), operands()["x"]))

    @parameterized.parameters((["float16"], True), (["bfloat16", "float16"], False), (["bfloat16", "float32"], False))
    def test_across_a_cast_that_the_layer_makes_anyway(self, dtypes, is_taken):
        cast = lambda x: functools.reduce(jnp.astype, dtypes, x)
        f = unpacked(lambda x, w: strided(cast(lax.pad(x, 0.0, _EDGES)), cast(w)))
        self.assertEqual("pad" not in names(jconv.accelerate(f), operands()), is_taken)
        self.assert_agree(jconv.accelerate(f), f, operands(), rtol=1e-3)

    def test_any_batch_size_may_be_exported(self):
        x, w = operands(3)["x"], operands()["w"]
        f = lambda x: variance(strided(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), w))
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 6, 8"), x.dtype)
        exported = jax.export.export(jax.jit(jconv.accelerate(f)), platforms=[self.platform])(shape)
        assert_close(exported.call(x), f(x), 1e-5)

    @parameterized.named_parameters(
        ("ones", lambda x, w: strided(lax.pad(x, 1.0, _EDGES), w), "not known to add zeros"),
        ("a traced value", lambda x, w: strided(lax.pad(x, 0 * x.max(), _EDGES), w), "not known to add zeros"),
        ("images", lambda x, w: strided(lax.pad(x, 0.0, ((0, 1, 0), *_EDGES[1:])), w), "adds images or channels"),
        ("channels", lambda x, w: strided(lax.pad(x[..., 1:], 0.0, (*_EDGES[:3], (1, 0, 0))), w), "or channels"),
        ("gaps", lambda x, w: strided(lax.pad(x, 0.0, (_NONE, (0, 0, 1), _NONE, _NONE)), w), "between the elements"),
        ("a crop", lambda x, w: strided(lax.pad(x, 0.0, (_NONE, (-1, 0, 0), _NONE, _NONE)), w, "SAME"), "crops"),
        ("wide", lambda x, w: strided(lax.pad(x, 0.0, (_NONE, (3, 0, 0), _NONE, _NONE)), w), "as wide as"),
        ("shared", lambda x, w: (padded := lax.pad(x, 0.0, _EDGES), strided(padded, w)), "another user"),
        ("reshaped", lambda x, w: strided(lax.pad(x, 0.0, _EDGES).reshape(2, 9, 6, C), w), "another shape"),
        ("rounded", lambda x, w: in_float32(lax.pad(x, 0.0, _EDGES).astype("bfloat16"), w), "another dtype"),
        ("pinned", lambda x, w: strided(precision.full_precision(lax.pad)(x, 0.0, _EDGES), w), "pinned"),
    )
    def test_a_near_miss_stays(self, f, reason):
        f = jconv.accelerate(unpacked(f))
        self.assertIn("pad", names(f, operands()))
        (miss,) = (miss for miss in jconv.explain(f, operands()).misses if miss.pattern == "padding")
        self.assertIn(reason, miss.reason)


def variance(y, centre=lambda y: y.mean((0, 1, 2), keepdims=True)):
    wide = y.astype(jnp.float32)
    return jnp.square(wide - centre(wide)).mean((0, 1, 2))


class VarianceTest(FusionTestCase):
    def half(self, mean):
        return (mean + normal(0, 4, 5, 6, C)).astype(jnp.float16)

    @parameterized.parameters("alone", "after a kernel")
    def test_a_mean_far_above_the_spread_costs_no_digits(self, where):
        """The mean of the squares, less the square of the mean, would be off by 10% here."""
        x, copy = self.half(1000), functools.partial(jconv.conv, w=jnp.ones((1, 1, 1, C), jnp.float16), groups=C)
        f = lambda x: (y := copy(x) if where != "alone" else x, variance(y))
        self.assertEqual(fused(jconv.accelerate(f), x), [] if where == "alone" else ["conv moments"])
        (got,), (slope,) = results(lambda x: jconv.accelerate(f)(x)[1], x)
        exact = np.float64(x)
        assert_close(got, exact.var((0, 1, 2)), 1e-6)
        assert_close(slope, 2 * (exact - exact.mean((0, 1, 2))) / 120 * np.float64(normal(9, C)), 1e-3)

    @parameterized.parameters(((), ["conv moments"]), ((3, 1, 1, 1), []))
    def test_a_power_of_two_is_a_square_unless_it_broadcasts(self, shape, into):
        f = unpacked(lambda x, w: (y := strided(x, w), (y ** jnp.full(shape, 2.0)).sum((0, 1, 2))))
        self.assert_fuses(f, operands(batch=1), into=into)

    def sums_in_gradient(self, f):
        gradient = jax.jit(jax.grad(lambda x: f(x)[0])).lower(self.half(0)).as_text()
        return gradient.count("stablehlo.reduce(")

    def test_the_gradient_takes_no_sum_of_its_own(self):
        self.assertGreater(self.sums_in_gradient(variance), 1)
        self.assertEqual(self.sums_in_gradient(jconv.accelerate(variance)), 1)  # The mean's.

    @parameterized.named_parameters(
        ("another count", lambda y: y.sum((0, 1, 2), keepdims=True) / 119),
        ("another array's mean", lambda y: (y * y).mean((0, 1, 2), keepdims=True)),
        ("a sum", lambda y: y.sum((0, 1, 2), keepdims=True)),
        ("fewer axes", lambda y: y.sum((1, 2), keepdims=True) / 120),
        ("a mean that is held", lambda y: lax.stop_gradient(y.mean((0, 1, 2), keepdims=True))),
    )
    def test_a_centre_that_is_not_the_mean_stays(self, centre):
        f = functools.partial(variance, centre=centre)
        self.assertNotIn("custom_jvp_call", names(jconv.accelerate(f), self.half(1)))


def training_step(model, x):
    """The gradient of a Keras model, and its arguments."""

    def loss(weights, others, x):
        y, others = model.stateless_call(weights, others, x, training=True)
        return y.astype(jnp.float32).sum(), others

    variables = model.trainable_variables, model.non_trainable_variables
    return jax.grad(loss, has_aux=True), *([jax.ShapeDtypeStruct(v.shape, v.dtype) for v in vs] for vs in variables), x


def on_a_hopper_card(f, *args):
    """The passes that get a kernel."""
    with jconv.options(target="sm_90"):
        rows = jconv.explain(f, *args)
    return [(row.op, row.layer.split()[1:], row.algorithm, row.fused) for row in rows if "pallas" in row.algorithm]


@functools.cache
def flax_twin(name):
    model, x = models.MODELS[name], jax.ShapeDtypeStruct(models.NETWORKS[name].shape, jnp.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)

    def loss(params, others, x):
        y, others = model.apply(others | {"params": params}, x, mutable=list(others))
        return y.sum(), others

    return on_a_hopper_card(jax.grad(precision.autocast(loss), has_aux=True), variables.pop("params"), variables, x)


POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")


class KerasCase(FusionTestCase):
    def use(self, policy):
        self.enterContext(jax.default_matmul_precision("default"))
        self.addCleanup(keras.config.set_dtype_policy, "float32")
        keras.config.set_dtype_policy(policy)
        # Only shapes are traced, so the weights are never drawn.
        self.enterContext(keras.StatelessScope(initialize_variables=False))


class BlockTest(KerasCase):
    @parameterized.parameters(zip(POLICIES, ("relu6", "hard_swish", "silu")))
    def test_a_block_is_fused_whole(self, policy, activation):
        self.use(policy)
        stack = [
            keras.layers.Conv2D(C, 1),
            keras.layers.BatchNormalization(),
            keras.layers.ReLU(6) if activation == "relu6" else keras.layers.Activation(activation),
            keras.layers.ZeroPadding2D(((0, 1), (0, 1))),
            keras.layers.DepthwiseConv2D(3, 2, use_bias=False),
            keras.layers.BatchNormalization(),
        ]
        model = precision.keras.autocast(keras.Sequential([keras.Input((8, 8, 4)), *stack]))
        step = training_step(model, jax.ShapeDtypeStruct((2, 8, 8, 4), jnp.float32))
        self.assertEqual(fused(*step), [f"input_scale input_bias {activation} conv moments"])

    @parameterized.parameters(*POLICIES[:2])
    def test_a_residual_that_only_a_layer_norm_reads_is_fused(self, policy):
        self.use(policy)
        x = keras.Input((3136, 96))
        stream = keras.layers.Dense(96)(x)
        y = stream + keras.layers.Dense(96)(keras.layers.Dense(384, "gelu")(stream))
        model = precision.keras.autocast(keras.Model(x, keras.layers.Dense(8)(keras.layers.LayerNormalization()(y))))
        self.enterContext(jconv.options(target="sm_90"))
        step = training_step(model, jax.ShapeDtypeStruct((128, 3136, 96), jnp.float32))
        self.assertIn("input_bias gelu conv bias residual", fused(*step))


@pytest.mark.long
class KernelTest(FusionTestCase):
    """The kernels' own bodies, on a widening layer, a norm, a pad and a depthwise layer."""

    @parameterized.product(policy=POLICIES[:2], kernels=(False, True))
    def test_values_and_gradients_are_float32s(self, policy, kernels):
        def block(dtype):
            layers = [
                keras.layers.Conv2D(64, 1, use_bias=False, dtype=dtype),
                keras.layers.BatchNormalization(dtype=dtype),
                keras.layers.Activation("silu", dtype=dtype),
                keras.layers.ZeroPadding2D(((0, 1), (0, 1)), dtype=dtype),
                keras.layers.DepthwiseConv2D(3, 2, use_bias=False, dtype=dtype),
                keras.layers.BatchNormalization(dtype=dtype),
                keras.layers.Identity(),
            ]
            model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
            others = [variable.value for variable in model.non_trainable_variables]
            return lambda weights: model.stateless_call(weights, others, x, training=True), model

        if kernels and not compat.HAS_GPU_INTERPRETER:
            self.skipTest("needs the GPU interpreter of JAX 0.11")
        x = 1 + normal(0, 2, 8, 8, 16)
        exact, model = block("float32")
        weights = [(v.ndim == 1) + normal(i, *v.shape) / 4 for i, v in enumerate(model.trainable_variables)]
        self.enterContext(jconv.options(interpret=kernels))
        fast = precision.autocast(block(policy)[0])
        self.assertIn("input_scale input_bias silu conv moments", fused(fast, weights))
        self.assert_agree(fast, exact, weights, rtol=5e-3)


@pytest.mark.long
class ApplicationsTest(KerasCase):
    def application(self, name, policy):
        self.use(policy)
        model = precision.keras.autocast(getattr(keras.applications, name)(weights=None, input_shape=(224, 224, 3)))
        return training_step(model, jax.ShapeDtypeStruct((128, 224, 224, 3), jnp.float32))

    @parameterized.product(
        names=[("EfficientNetB0", "efficientnet_b0"), ("MobileNetV2", "mobilenet_v2"), ("ConvNeXtTiny", "convnext_t")],
        policy=POLICIES,
    )
    def test_an_application_gets_its_flax_twins_kernels(self, names, policy):
        layers, twins = on_a_hopper_card(*self.application(names[0], policy)), flax_twin(names[1])
        of = lambda algorithm, rows: [row for row in rows if row[2] == algorithm]
        self.assertEqual(of("pallas_rows", layers), of("pallas_rows", twins))
        self.assertNotEmpty(of("pallas_rows", layers))
        if names[0] == "ConvNeXtTiny":
            self.assertEqual(*([row[3] for row in of("pallas_pointwise", rows)] for rows in (layers, twins)))
        # Their steps differ, by Keras's stochastic depth and its order in a norm, and so may a close decision.
        ours, theirs = ({(op, *layer) for op, layer, *_ in of("pallas_pointwise", rows)} for rows in (layers, twins))
        self.assertContainsSubset({row for row in theirs if "x7x7x" not in row[1]}, ours)

    @parameterized.parameters(*POLICIES)
    def test_mobilenet_v3(self, policy):
        """The first block's input is also its residual, so that is written anyway."""
        found = collections.Counter(fused(*self.application("MobileNetV3Large", policy)))
        whole = "input_scale input_bias {} conv moments".format
        self.assertEqual(found, {"conv moments": 1, whole("relu"): 5, whole("hard_swish"): 9})

    @parameterized.parameters(*POLICIES)
    def test_resnet50(self, policy):
        """The stem's pad is its padding. Keras's convolutions have biases, and it strides a block's first one."""
        step = self.application("ResNet50", policy)
        self.assertEndsWith(jconv.explain(*step)[0].layer, "f16 128x224x224x3 7x7/2")
        self.enterContext(jconv.options(target="sm_90"))
        found, whole = collections.Counter(fused(*step)), "input_scale input_bias {}relu conv bias moments".format
        # Of 16 joins, three lead to a stride and one to the head.
        self.assertEqual((found[whole("")], found[whole("input_residual ")]), (32, 12))


if __name__ == "__main__":
    absltest.main()
