"""The pattern for layer, RMS, group and instance norms, as libraries and people write them."""

import functools
import tempfile
import unittest
from unittest import mock

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.sharding import AxisType, PartitionSpec

import jconv
import precision
from jconv import compat
from jconv.algorithms.mosaic import norm as kernel
from jconv.algorithms.portable import norm as plain
from jconv.testing import assert_close
from jconv.transforms.fusion import driver
from jconv.transforms.fusion.norm import indexing
from tests import libraries
from tests.cases import ON_GPU, sample
from tests.transforms.fusions import FusionTestCase, under_a_mesh, unpacked, walk
from tests.transforms.programs import normal

C = 16
AFFINE = "scale bias"


def operands(shape=(4, 16, 16, C)):
    """The sizes coincide, so that a wrong axis would fit."""
    arrays = dict(x=shape, r=shape, g=(C,), b=(C,), c=(C,), t=(shape[0], 1, 1, C), u=(shape[0], 1, 1, C))
    return {name: jnp.asarray(1 + normal(i, *each)) for i, (name, each) in enumerate(arrays.items())}


def standard(x, axes=-1, **keywords):
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True, **keywords) + 1e-5)


def grouped(x, groups=4):
    return standard(x.reshape(*x.shape[:-1], groups, -1), (1, 2, 4)).reshape(x.shape)


def linen(layer):
    def f(x, g, b):
        names = jax.eval_shape(layer.init, jax.random.key(0), x).get("params", ())
        return layer.apply({"params": {name: {"scale": g, "bias": b}[name] for name in names}}, x)

    return f


def nnx(name, **keywords):
    def f(x, g, b):
        nnx = libraries.import_nnx()
        layer = getattr(nnx, name)(C, **keywords, rngs=nnx.Rngs(0))
        layer.scale[...], layer.bias[...] = g, b
        return layer(x)

    return f


def equinox(layer, *maps):
    def f(x, g, b):
        model = eqx.tree_at(lambda each: (each.weight, each.bias), layer, (g, b))
        return functools.reduce(lambda f, axis: jax.vmap(f, axis, axis), maps, model)(x)

    return f


def keras(name, **keywords):
    def f(x, g, b):
        layer = getattr(libraries.require("keras").layers, name)(**keywords)
        with jax.ensure_compile_time_eval():
            layer.build(x.shape)
        return layer.stateless_call([g, b][: len(layer.weights)], [], x)[0]

    return f


def llama(x, g):
    return x * lax.pow((x * x).sum(-1, keepdims=True) * (1 / C) + 1e-6, -0.5) * g


NORMS = {
    "linen layer": (linen(nn.LayerNorm()), f"layer_norm {AFFINE}"),
    "linen layer, two passes": (linen(nn.LayerNorm(use_fast_variance=False, use_bias=False)), "layer_norm scale"),
    "linen rms": (linen(nn.RMSNorm()), "rms_norm scale"),
    "linen group": (linen(nn.GroupNorm(4)), f"group_norm {AFFINE}"),
    "linen one group": (linen(nn.GroupNorm(1, use_scale=False, use_bias=False)), "group_norm"),
    "linen instance": (linen(nn.InstanceNorm()), f"instance_norm {AFFINE}"),
    "nnx layer": (nnx("LayerNorm"), f"layer_norm {AFFINE}"),
    "nnx group": (nnx("GroupNorm", num_groups=2), f"group_norm {AFFINE}"),
    "equinox layer": (equinox(eqx.nn.LayerNorm(C), 0, 0, 0), f"layer_norm {AFFINE}"),
    "equinox layer, channels first": (equinox(eqx.nn.LayerNorm(C), 1, 1, 0), f"layer_norm {AFFINE}"),
    "equinox rms": (equinox(eqx.nn.RMSNorm(C), 0, 0, 0), f"rms_norm {AFFINE}"),
    "equinox group": (equinox(eqx.nn.GroupNorm(4, C), 0), f"group_norm {AFFINE}"),
    "keras layer": (keras("LayerNormalization"), f"layer_norm {AFFINE}"),
    "keras rms": (keras("RMSNormalization"), "rms_norm scale"),
    "keras group": (keras("GroupNormalization", groups=4), f"group_norm {AFFINE}"),
    "keras group, channels first": (keras("GroupNormalization", groups=4, axis=1), f"group_norm {AFFINE}"),
    "jax": (lambda x: jax.nn.standardize(x), "layer_norm"),
    "a power": (llama, "rms_norm scale"),
    "a power of 2.0": (lambda x: x * lax.rsqrt((x**2.0).mean(-1, keepdims=True) + 1e-6), "rms_norm"),
    "a quotient": (lambda x: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True), "layer_norm"),
    "unbiased": (lambda x: standard(x, ddof=1), "layer_norm scale"),
    "unit length": (lambda x: x / jnp.sqrt((x**2).sum(-1, keepdims=True) + 1e-9), "rms_norm scale"),
    "no batch": (lambda x, g: standard(x.reshape(-1, 2, 8), (0, 2)).reshape(-1, C) * g, "group_norm scale"),
    "a time input": (
        lambda x, g, b, c, t, u: jax.nn.silu((grouped(x + c) * g + b) * (1 + t) + u),
        f"input_bias group_norm {AFFINE} silu",
    ),
    "a time input before": (lambda x, t: jax.nn.mish(grouped(x + t)), "input_bias group_norm mish"),
    "adaptive": (lambda x, t, u: standard(x) * (1 + t) + u, f"layer_norm {AFFINE}"),
    "a join": (lambda x, g, r: jax.nn.relu(grouped(x) * g + r), "group_norm scale residual relu"),
    "before a stream": (lambda x, c: standard(h := x + c) @ jnp.eye(C) + h, "layer_norm"),
    "a gain by position": (lambda x, g, b: standard(x) * g * b[:, None], "layer_norm scale"),
    "a gain along the wrong axis": (lambda x, g: standard(x) * g[:, None], "layer_norm"),
    "a gain from whole numbers": (lambda x: standard(x) * (jnp.int32(6) & 3).astype(x.dtype), "layer_norm scale"),
    "in a loop": (lambda x, g: lax.fori_loop(0, 2, lambda _, h: standard(h) * g, x), "layer_norm scale"),
    "in a checkpoint": (lambda x: jax.checkpoint(standard)(x), "layer_norm"),
    "a gain that is the input's": (lambda x: standard(x) * x.max((1, 2), keepdims=True), "layer_norm scale"),
}

mean = functools.partial(jnp.mean, axis=-1, keepdims=True)
NEAR_MISSES = {
    "another mean": lambda x: (x - x.mean(-2, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5),
    "no centring": lambda x: x * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5),
    "centred, over the mean square": lambda x: (x - mean(x)) * lax.rsqrt(mean(x * x) + 1e-5),
    "a wrong count": lambda x: (x - x.sum(-1, keepdims=True) / 17) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5),
    "epsilon outside the root": lambda x: (x - mean(x)) / (x.std(-1, keepdims=True) + 0.1),
    "a floor": lambda x: x * lax.rsqrt(jnp.maximum(mean(x * x), 2.0)),
    "transposed statistics": lambda x: x * lax.rsqrt(mean(x * x) + 1e-5).swapaxes(1, 2),
    "a transposed input": lambda x: x.swapaxes(2, 3) * lax.rsqrt(mean(x * x) + 1e-5),
    "statistics along the channels": lambda x: x * lax.rsqrt(mean(x * x) + 1e-5).swapaxes(2, 3),
    "another array's statistics": lambda x, r: r * lax.rsqrt(mean(x * x) + 1e-5),
    "a product with its transpose": lambda x: x * lax.rsqrt(mean(x * x.swapaxes(1, 2)) + 9),
    "groups that interleave": lambda x: standard(x.reshape(4, -1, 4, 4), (1, 2)).reshape(x.shape) * jnp.arange(C),
    "a mean without a gradient": lambda x: (x - lax.stop_gradient(mean(x))) * lax.rsqrt(x.var(-1, keepdims=True)),
    "statistics that are returned": lambda x: (x * (factor := lax.rsqrt(mean(x * x))), factor),
    "a batch norm": lambda x: standard(x, (0, 1, 2)),
    "a fourth power": lambda x: x * lax.rsqrt(mean(jnp.square(x * x))),
}
MAY_FUSE = ("groups that interleave",)


def norms(f, *args):
    return [" ".join(op.params["work"].fused_steps) for op in walk(f, *args) if op.name == "jconv_norm"]


class PlainNormTestCase(FusionTestCase):
    """The kernel has tests of its own, so here lax's ops stand in for it."""

    def setUp(self):
        super().setUp()
        self.enter_context(jconv.options(algorithm="pallas_norm", interpret=True, tuning="heuristic"))
        self.enter_context(mock.patch.object(kernel, "run", plain.run))
        self.enter_context(mock.patch.object(compat, "HAS_GPU_INTERPRETER", True))


class PatternTest(PlainNormTestCase):
    @parameterized.parameters(*NORMS)
    def test_finds(self, name):
        f, steps = unpacked(NORMS[name][0]), NORMS[name][1]
        self.assertEqual(norms(jconv.accelerate(f), operands()), [steps])

    @parameterized.parameters("a time input", "equinox group", *sample(list(NORMS), 3))
    def test_agrees(self, name):
        f = unpacked(NORMS[name][0])
        self.assert_agree(jconv.accelerate(f), f, operands())

    @parameterized.parameters("linen layer", "linen rms", "a time input", "a join")
    def test_finds_it_again_once_autocast_has_written_it_out(self, name):
        f, steps = unpacked(NORMS[name][0]), NORMS[name][1]
        self.assertEqual(norms(precision.autocast(jconv.accelerate(f)), operands()), [steps])

    @parameterized.parameters(*NEAR_MISSES)
    def test_a_near_miss(self, name):
        f = unpacked(NEAR_MISSES[name])
        if name in MAY_FUSE:
            self.assert_agree(jconv.accelerate(f), f, operands())
        else:
            self.assertEmpty(norms(jconv.accelerate(f), operands()))

    def test_an_epsilon_outside_the_root_is_explained(self):
        misses = jconv.explain(jconv.accelerate(unpacked(NEAR_MISSES["epsilon outside the root"])), operands()).misses
        self.assertIn("its epsilon lies outside the root", [miss.reason for miss in misses])

    def test_autocast_has_it_read_and_write_half_between_two_products(self):
        f = lambda a: jax.nn.gelu(linen(nn.LayerNorm())(a["x"] @ jnp.eye(C) + a["c"], a["g"], a["b"])) @ jnp.eye(C)
        (op,) = (op for op in walk(precision.autocast(f), operands()) if op.name == "jconv_norm")
        self.assertEqual(op.params["work"].fused_steps, ("input_bias", "layer_norm", "scale", "bias", "gelu_tanh"))
        self.assertEqual([op.inputs[0].dtype, op.outputs[0].dtype], [jnp.float16] * 2)
        report = precision.verify(lambda a: jnp.square(f(a)).mean(), operands())
        self.assertTrue(report.ok, report)

    @parameterized.parameters(
        (
            lambda x, g: standard(x.astype("float32")).astype(x.dtype) * g.astype(x.dtype),
            "layer_norm scale",
            "bfloat16",
        ),
        (lambda x, g: standard(x.astype("float32")).astype(x.dtype) * g, "layer_norm", "bfloat16"),
        (lambda x, g: standard(x.astype("float32")) * g, "layer_norm scale", "float32"),
    )
    def test_rounds_where_a_model_that_is_cast_by_hand_does(self, f, steps, dtype):
        x, g = operands()["x"].astype("bfloat16"), operands()["g"]
        (op,) = (op for op in walk(jconv.accelerate(f), x, g) if op.name == "jconv_norm")
        self.assertEqual((" ".join(op.params["work"].fused_steps), op.outputs[0].dtype), (steps, dtype))
        assert_close(jconv.accelerate(f)(x, g), f(x, g), 8e-3)

    @parameterized.named_parameters(
        ("forward mode", lambda f: lambda a: jax.jvp(f, [a], [a])),
        ("second order", lambda f: jax.grad(lambda a: jnp.square(jax.grad(lambda a: (f(a) ** 2).sum())(a)["g"]).sum())),
        ("vmap", lambda f: lambda a: jax.vmap(lambda x: f(a | {"x": x}), 1)(jnp.stack([a["x"], a["r"]], 1))),
        ("an ensemble", lambda f: lambda a: jax.vmap(lambda g: f(a | {"g": g}))(jnp.stack([a["g"], a["b"]]))),
        (
            "by example",
            lambda f: (
                lambda a: jax.vmap(lambda x: jax.grad(lambda g: f(a | {"x": x, "g": g}).var())(a["g"]))(
                    jnp.stack([a["x"], a["r"]])
                )
            ),
        ),
        ("checkpoint", lambda f: jax.grad(jax.checkpoint(lambda a: f(a).var()))),
        ("to_lax", jconv.to_lax),
        ("to_lax of a gradient", lambda f: jconv.to_lax(jax.grad(lambda a: f(a).var()))),
        ("a transposed gradient", lambda f: lambda a: jax.linear_transpose(jax.vjp(f, a)[1], a["x"])((a,))),
    )
    def test_under(self, transform):
        alone = lambda x, g, b: jax.nn.silu(grouped(x) * g + b)
        for f in map(unpacked, (alone, lambda x, g, b: x + 2 * alone(x, g, b))):
            got, want = (jax.tree.leaves(jax.jit(transform(each))(operands())) for each in (jconv.accelerate(f), f))
            assert_close(np.concatenate(got, None), np.concatenate(want, None), 2e-5)

    @parameterized.named_parameters(
        ("a residual block", lambda x, g: x + jnp.sin(standard(x) * g), [True]),
        ("channels first", lambda x, g: x + jnp.sin(standard(x, 1) * g[:, None, None]), [True]),
        ("two norms of it", lambda x, g: jnp.sin(standard(x) * g) + jnp.sin(grouped(x)), [False, True]),
        ("an earlier reader", lambda x, g: jnp.cos(x) + jnp.sin(standard(x) * g), [False]),
        ("a reader with no gradient", lambda x, g: jnp.sin(standard(x) * g) + lax.stop_gradient(x), [False]),
    )
    def test_its_backward_pass_adds_the_gradient_from_later_readers(self, f, adds):
        f = unpacked(f)
        gradient = jax.grad(lambda a: jconv.accelerate(f)(a).var())
        found = [op.params.get("hands_on", False) for op in walk(gradient, operands()) if op.name == "jconv_norm_grads"]
        self.assertEqual(found, adds)
        self.assert_agree(jconv.accelerate(f), f, operands())

    def test_what_it_hands_on_is_not_mapped_with_its_gain(self):
        x, gains = operands()["x"], jnp.ones((2, C))
        f = jconv.accelerate(lambda g: (standard(y := x + 1) * g, 2 * y))
        np.testing.assert_array_equal(jax.vmap(f, out_axes=(0, None))(gains)[1], 2 * (x + 1))

    @parameterized.product(kind=[AxisType.Auto, AxisType.Explicit], name=["linen layer", "adaptive"])
    def test_each_device_takes_its_share_of_the_batch(self, kind, name):
        f = lambda a: jnp.sin(unpacked(NORMS[name][0])(a)) + a["x"]
        with under_a_mesh(kind):
            arrays = {k: jax.device_put(a, PartitionSpec(*["data"] * (a.ndim > 1))) for k, a in operands().items()}
            loss = lambda f: jax.jit(jax.value_and_grad(lambda a: (f(a) * a["r"]).sum()))
            self.assertIn("a batch of 2 on each device", jconv.explain(jconv.accelerate(f), arrays)[0].reason)
            got, want = (jax.tree.leaves(loss(each)(arrays)) for each in (jconv.accelerate(f), f))
        assert_close(np.concatenate(got, None), np.concatenate(want, None), 2e-5)

    @parameterized.parameters(
        ((), ("data",), ["layer_norm"]), ((None, "data"), (), []), ((None, None, None, "data"), (), [])
    )
    def test_leaves_what_a_mesh_splits_otherwise(self, of_x, of_t, found):
        f = lambda x, t: standard(x) * t
        with under_a_mesh(AxisType.Explicit):
            args = [jax.device_put(operands()[k], PartitionSpec(*axes)) for k, axes in (("x", of_x), ("t", of_t))]
            self.assertEqual(norms(jconv.accelerate(f), *args), found)
            self.assertEqual(*(jax.make_jaxpr(each)(*args).out_avals for each in (jconv.accelerate(f), f)))


def repeated(f, times, start):
    return functools.reduce(lambda value, _: f(value), range(times), start)


class PlanTest(FusionTestCase):
    @parameterized.named_parameters(
        ("many squares", lambda x: standard(x) + repeated(lambda v: 0.3 * v * v, 25, x)),
        ("a huge factor", lambda x: x * lax.rsqrt(repeated(lambda v: v * 1e30, 12, mean(x * x)))),
        ("a tiny factor", lambda x: x * lax.rsqrt(repeated(lambda v: v * 1e-30, 12, mean(x * x)))),
        ("Newton's steps", lambda x: standard(x) * repeated(lambda c: (c + 2 / c) / 2, 40, jnp.float32(1))),
        ("a long product", lambda x: standard(x) * repeated(lambda c: lax.mul(c, 0.999), 1100, 1.0)),
    )
    def test_one_that_is_too_small_changes_nothing(self, f):
        traced = lambda: [op.name for op in walk(jconv.accelerate(lambda x: f(x)), operands()["x"][:2])]
        with jconv.options(target="sm_90"):
            got = traced()
            with mock.patch.object(driver, "PATTERNS", [each for each in driver.PATTERNS if each.name != "norm"]):
                self.assertEqual(got, traced())

    def test_a_convolution_refuses_its_name(self):
        with self.assertRaisesRegex(ValueError, "algorithm.*pallas_norm"):
            jconv.conv(operands()["x"], jnp.ones((3, 3, C, C)), algorithm="pallas_norm")

    @parameterized.named_parameters(
        ("a batch", (128, 56, 56, 96), None, True),
        ("one image", (1, 7, 7, 768), None, True),
        ("a classifier's input", (8, 768), None, False),
        ("rows of less than a sector", (64, 56, 56, 6), None, False),
        ("groups of a batch", (64, 64, 64, 128), 32, True),
        ("groups of one small image", (1, 16, 16, 512), 32, True),
        ("groups of one large image", (1, 512, 512, 128), 32, False),
    )
    def test_the_heuristic(self, shape, groups, takes_it):
        layer = (functools.partial(nn.GroupNorm, groups) if groups else nn.LayerNorm)(use_scale=False, use_bias=False)
        f = jax.checkpoint(lambda x: layer.apply({}, x))  # A body that holds nothing else is entered too.
        with jconv.options(target="sm_90"):
            rows = jconv.explain(jconv.accelerate(f), jax.ShapeDtypeStruct(shape, jnp.float16))
        self.assertEqual([row.algorithm for row in rows], ["pallas_norm"] * takes_it)
        reasons = [miss.reason for miss in rows.misses if miss.pattern == "norm"]
        self.assertEqual(reasons, ["XLA is expected to be faster"] * (not takes_it))

    def test_symbolic_sizes_are_left(self):
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 16"), jnp.float32)
        f = lambda x, w: standard(x) * standard(w).sum(0) + (standard(w)[None] * x[:, None]).sum(1)
        with jconv.options(target="sm_90"):
            self.assertEmpty(norms(jconv.accelerate(f), x, jnp.ones((256, C))))

    def test_its_name_leaves_convolutions_free(self):
        f = lambda x, w: standard(jconv.conv(x, w, padding="SAME")).sum()
        with jconv.options(target="sm_90", algorithm="pallas_norm"):
            rows = jconv.explain(jax.value_and_grad(jconv.accelerate(f)), operands()["x"], jnp.ones((3, 3, C, C)))
        self.assertEqual([row.algorithm for row in rows], ["xla", "pallas_norm", "pallas_norm", "xla"])
        self.assertEqual(rows[1].layer, "f32 4x16x16x16 layer_norm")

    @unittest.skipUnless(ON_GPU or compat.HAS_GPU_INTERPRETER, "needs a GPU, or the interpreter of JAX 0.11")
    def test_it_can_be_tuned(self):
        self.enter_context(jax.default_device(jax.devices()[0]))
        folder = self.enter_context(tempfile.TemporaryDirectory())
        with jconv.options(algorithm="pallas_norm", interpret=not ON_GPU, cache_dir=folder):
            rows = jconv.tune(jax.grad(lambda x: jconv.accelerate(standard)(x).var()), jnp.ones((128, 8)))
        self.assertEqual(
            [(row.op, row.fused) for row in rows], [(op, ("layer_norm",)) for op in ("forward", "input_grad")]
        )
        self.assertEmpty([trial for row in rows for trial in row.trials if trial.failure])


class IndexTest(parameterized.TestCase):
    @parameterized.parameters(range(20))
    def test_follows_numpy(self, seed):
        rng, array = np.random.default_rng(seed), np.arange(64)
        value, index = array, indexing.of(array.shape)
        for _ in range(3):
            value = value.reshape(rng.choice([1, 2, 4]), rng.choice([1, 2, 8]), -1)
            order, to = rng.permutation(3), (len(value), rng.choice([1, 2]), *value.shape[1:])
            if rng.random() < 0.3:
                index, value = (
                    indexing.broadcast(index, value.shape, to, (0, 2, 3)),
                    np.broadcast_to(value[:, None], to),
                )
            else:
                index, value = indexing.transposed(index, value.shape, order), value.transpose(order)
        np.testing.assert_array_equal(indexing.arranged(array, index, value.shape), value)


if __name__ == "__main__":
    absltest.main()
