"""`to_lax` and `products_saveable`, with the tools that they are for."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import checkify, jet

import jconv
import precision
from jconv import testing
from tests import cases, libraries
from tests.transforms.fusions import C, FusionTestCase, mobilenet, operands, straight_through, walk
from tests.transforms.programs import normal

NOT_PLAIN = ("jconv", "reduce_precision", "remat", "optimization_barrier")


def fused(a):
    steps = dict(input_scale=a["s"], input_activation="silu", activation="sigmoid", groups=C, padding=1)
    return jconv.fused_conv(a["x"], a["w"], a["b"], **steps)


class Network(nn.Module):
    """Each of its layers once stopped a tool."""

    pools: bool = True

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(C, (3, 3))(x)))
        if self.pools:
            x = nn.avg_pool(nn.max_pool(x, (3, 2), (2, 1), "SAME"), (2, 2))
        x = nn.gelu(nn.LayerNorm()(nn.Conv(C, (3, 3), feature_group_count=C)(x)))
        return nn.Dense(4)(x.mean((1, 2)))


def network(**keywords):
    model, x = Network(**keywords), normal(0, 2, 9, 8, 3)
    shapes, tree = jax.tree.flatten(jax.eval_shape(model.init, jax.random.key(0), x))
    variables = tree.unflatten(normal(i, *leaf.shape) / 4 + (leaf.ndim == 1) for i, leaf in enumerate(shapes))
    return lambda x: model.apply(variables, x), x


class OnnxTest(parameterized.TestCase):
    @parameterized.parameters("2, ...", "batch, ...")
    @pytest.mark.every_jax
    def test_a_frozen_network_gives_the_same_result_in_onnx_runtime(self, sizes):
        jax2onnx, onnxruntime, onnx = map(libraries.require, ("jax2onnx", "onnxruntime", "onnx"))
        f, x = network()
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes, like=x.shape), x.dtype)
        frozen = jconv.freeze(precision.autocast(f), shape)
        model = jax2onnx.to_onnx(jconv.to_lax(frozen), [shape])
        filters = [weights for weights in model.graph.initializer if list(weights.dims).count(3) >= 2]
        self.assertEqual([weights.data_type for weights in filters], [onnx.TensorProto.FLOAT16] * 2)
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        (got,) = session.run(None, {session.get_inputs()[0].name: np.asarray(x)})
        testing.assert_close(got, frozen(x), 2e-3)
        testing.assert_close(got, f(x), 5e-3)

    @pytest.mark.every_jax
    def test_an_int8_model_gives_the_same_result_in_onnx_runtime(self):
        jax2onnx, onnxruntime = map(libraries.require, ("jax2onnx", "onnxruntime"))
        x, w = normal(0, 2, 8, 8, 16), normal(1, 3, 3, 16, 16) / 12
        f = lambda x: jconv.conv(nn.max_pool(nn.relu(jconv.conv(x, w)), (2, 2), (2, 2)), w)
        quantized = precision.quantize_model(f, [x])
        model = jax2onnx.to_onnx(jconv.to_lax(quantized), [jax.ShapeDtypeStruct(x.shape, x.dtype)])
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        (got,) = session.run(None, {session.get_inputs()[0].name: np.asarray(x)})
        testing.assert_close(got, quantized(x), 1e-6)


class ToLaxTest(FusionTestCase):
    def convolutions(self, f, *args):
        """The dtype of each. Nothing else that is not plain lax may be left."""
        found = list(walk(f, *args))
        self.assertEmpty([op.name for op in found if op.name.startswith(NOT_PLAIN)])
        return [op.inputs[0].dtype.name for op in found if op.name == "conv_general_dilated"]

    @parameterized.parameters(
        cases.Case((2, 7, 8, 6), (3, 2), 4, groups=2, stride=(2, 1), padding=((1, 4), (-1, 0)), flip=True),
        cases.depthwise((2, 9, 8), (3,), 2, dilation=2, layout="NCW", dtype="float16"),
    )
    def test_the_three_passes_are_one_convolution_each(self, case):
        x, w = case.operands()
        y = testing.conv(x, w, **case.keywords)
        dy = cases.random(y.shape, case.dtype, seed=2)
        passes = jconv.to_lax(lambda *arrays: cases.three_passes(case, None, *arrays))
        self.assertEqual(self.convolutions(passes, x, w, dy), [case.dtype] * 3)
        dx = testing.conv_input_grad(dy, w, x.shape, **case.keywords)
        for got, want in zip(passes(x, w, dy), (y, dx, testing.conv_filter_grad(x, dy, w.shape, **case.keywords))):
            testing.assert_close(got, want, cases.RTOL[case.dtype])

    def test_integers_stay_exact(self):
        x, w = cases.Case((1, 5, 4), (2,), 4, dtype="int8").operands()
        np.testing.assert_array_equal(jconv.to_lax(jconv.conv)(x, w), testing.conv(x, w))
        program = str(jax.make_jaxpr(jconv.to_lax(jconv.conv))(x, w))
        self.assertNotRegex(program, "conv_general_dilated|barrier|f16|f32")
        dx = jconv.to_lax(lambda: jconv.conv_input_grad(x[:, 1:], w, x.shape))()
        np.testing.assert_array_equal(dx, testing.conv_input_grad(x[:, 1:], w, x.shape))

    def test_int8_is_pooled_as_floats(self):
        x = np.arange(-128, 128, dtype=np.int8).reshape(1, 8, 8, 4)
        pool = jconv.to_lax(lambda x: lax.reduce_window(x, np.int8(-128), lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME"))
        np.testing.assert_array_equal(pool(x), x[:, 1::2, 1::2], strict=True)
        self.assertEqual([op.inputs[0].dtype for op in walk(pool, x) if op.name == "reduce_window_max"], [np.float32])

    @pytest.mark.every_jax
    def test_an_autocast_network_keeps_its_dtypes_and_its_gradient(self):
        f, params = mobilenet()
        plain = jconv.to_lax(precision.autocast(f))
        self.assertEqual(self.convolutions(plain, params), ["float16"] * 5)
        self.assert_agree(plain, f, params, rtol=2e-2)
        self.convolutions(jconv.to_lax(jax.grad(lambda params: precision.autocast(f)(params)[0].sum())), params)

    def test_checkify_finds_a_nan_that_a_convolution_makes(self):
        x, w = jnp.array([[[np.inf], [-np.inf]]]), jnp.ones((2, 1, 1))
        error, _ = checkify.checkify(jconv.to_lax(jconv.conv), checkify.nan_checks)(x, w)
        self.assertIn("nan generated by primitive: conv_general_dilated", error.get())

    def test_checkify_finds_no_fault_in_the_gradient_of_a_padded_pooling(self):
        f, x = network()
        with jconv.options(target="sm_90"):
            grad = jconv.to_lax(jax.grad(lambda x: precision.autocast(f)(x).sum()))
            error, _ = jax.jit(checkify.checkify(grad, checkify.index_checks | checkify.nan_checks))(x)
        self.assertIsNone(error.get())

    def test_jet_gives_the_second_derivative(self):
        arrays, v = operands(), normal(7, *operands()["x"].shape)
        f = lambda x: fused(arrays | {"x": x})
        _, (_, second) = jet.jet(jconv.to_lax(f), [arrays["x"]], [[v, 0 * v]])
        testing.assert_close(second, jax.jvp(lambda x: jax.jvp(f, [x], [v])[1], [arrays["x"]], [v])[1], 1e-5)

    @pytest.mark.every_jax
    def test_jet_takes_an_autocast_network(self):
        f, x = network(pools=False)  # jet has no rule for a maximum over windows.
        v = normal(7, *x.shape)
        _, (first,) = jax.jit(lambda x: jet.jet(jconv.to_lax(precision.autocast(f)), [x], [[v]]))(x)
        testing.assert_close(first, jax.jit(lambda x: jax.jvp(f, [x], [v])[1])(x), 2e-2)

    def test_custom_derivatives_survive(self):
        self.assertEqual(jax.grad(jconv.to_lax(straight_through))(-1.0), 1)

    def test_pooling_and_half_products_keep_their_values_and_gradients(self):
        def f(x, w):
            pooled = nn.max_pool(x, (3, 2), (2, 1), "SAME")
            rows, w = x[0, 0].astype(jnp.float16), w.astype(jnp.float16)
            return pooled, rows @ w, jnp.einsum("ik,jk->ij", rows, w, preferred_element_type=jnp.float32)

        self.assert_agree(jconv.to_lax(f), f, operands()["x"], normal(1, C, C), rtol=1e-3)

    @parameterized.parameters((jax.checkpoint_policies.dots_saveable, 2), (jconv.products_saveable, 1))
    def test_products_saveable_saves_a_convolution(self, policy, forward_passes):
        f, a = jax.checkpoint(lambda x, w: jnp.sin(jconv.conv(x, w)).sum(), policy=policy), operands()
        names = [op.name for op in walk(jax.value_and_grad(f), a["x"], a["v"])]
        self.assertEqual(names.count("jconv_forward"), forward_passes)

    def test_products_saveable_saves_attention(self):
        attend = precision.autocast(lambda q: jnp.sin(jax.nn.dot_product_attention(q, q, q)).sum())
        with jconv.options(target="sm_90"), jax.default_matmul_precision("default"):
            f = jax.value_and_grad(jax.checkpoint(attend, policy=jconv.products_saveable))
            self.assertEqual([op.name for op in walk(f, normal(0, 1, 32, 2, 8))].count("jconv_attention"), 1)


if __name__ == "__main__":
    absltest.main()
