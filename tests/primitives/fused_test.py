"""The fused primitives against lax, under every transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jconv
from jconv import activations, primitives
from jconv.ops.shared.checks import check_call
from jconv.primitives.fused import FUSED
from jconv.primitives.passes import COMPOSITES
from jconv.reports import sites
from tests.cases import ConvTestCase, random

SHAPES = dict(
    x=(4, 5, 6, 8),
    w=(3, 3, 1, 8),
    input_centre=(8,),
    input_scale=(8,),
    input_bias=(8,),
    bias=(8,),
    residual=(4, 5, 6, 8),
)
EVERYTHING = dict(input_activation="silu", activation="gelu", moments=True)

# A widening 1x1 layer, with what only dense layers take.
DENSE_SHAPES = dict.fromkeys(("x", "input_residual", "input_factor"), (2, 3, 4, 5))
DENSE_SHAPES |= dict.fromkeys(("input_centre", "input_scale", "input_bias"), (5,))
DENSE_SHAPES |= dict(w=(1, 1, 5, 6), bias=(6,), gain=(6,), residual=(2, 3, 4, 6))
ALL_DENSE = tuple(DENSE_SHAPES)
DENSE_SHAPES["excitation"] = (2, 1, 1, 5)
JOIN = ("x", "w", "input_centre", "input_scale", "input_bias", "input_residual")
DENSE = {
    "everything": (ALL_DENSE, EVERYTHING | dict(gives_input=True)),
    "a join, and a norm's correction": (JOIN, dict(input_activation="silu", moments=True, gives_input=True)),
    "an excitation, and a gain": (
        (*JOIN[:-1], "excitation", "bias", "gain"),
        dict(input_activation="silu", moments=True, gives_input=True),
    ),
}


def operands(*names):
    return {name: jnp.asarray(random(SHAPES[name], seed=i)) for i, name in enumerate(names or SHAPES)}


def dense_operands(names):
    return {name: jnp.asarray(random(DENSE_SHAPES[name], seed=i)) / 2 for i, name in enumerate(names)}


def fused(arrays, **steps):
    x, w = arrays["x"], arrays["w"]
    groups = x.shape[-1] // w.shape[2]
    call = check_call(x.shape, w.shape, (x.dtype, w.dtype), groups=groups, padding="SAME", precision="highest")
    return primitives.convolve_fused(**arrays, spec=call.spec, options=call.options, **steps)


def with_lax(arrays, input_activation=None, activation=None, moments=False, gives_input=False):
    x, w = arrays["x"], arrays["w"]
    h = (x - arrays.get("input_centre", 0)) * arrays.get("input_scale", 1) + arrays.get("input_bias", 0)
    h = activations.resolve("", input_activation)(h + arrays.get("input_residual", 0)) * arrays.get("input_factor", 1)
    h, groups = h * arrays.get("excitation", 1), x.shape[-1] // w.shape[2]
    u = lax.conv_general_dilated(h, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), groups, 1, "highest")
    z = (u + arrays.get("bias", 0)) * arrays.get("gain", 1) + arrays.get("residual", 0)
    y = activations.resolve("", activation)(z)
    return [y, *[y.sum((0, 1, 2)), (y * y).sum((0, 1, 2))] * moments, *[h] * gives_input]


def loss_of(layer, **steps):
    return lambda arrays: sum(jnp.vdot(out, random(out.shape, seed=9)) for out in layer(arrays, **steps))


def primitive_names(jaxpr):
    return [eqn.primitive.name for eqn in jaxpr.eqns if eqn.primitive.name.startswith("jconv")]


class FusedTest(ConvTestCase):
    def assert_agree(self, transform, arrays, **steps):
        got, want = (jax.jit(transform(functools.partial(f, **steps)))(arrays) for f in (fused, with_lax))
        jax.tree.map(functools.partial(self.assert_close, rtol=2e-5), got, want)

    @parameterized.parameters(
        (tuple(SHAPES), EVERYTHING),
        (("x", "w", "input_scale", "input_bias"), dict(input_activation="relu6", moments=True)),
        (("x", "w", "bias"), dict(activation="relu")),
        (("x", "w", "bias"), dict(activation="hard_swish")),
    )
    def test_values_and_gradients(self, names, steps):
        self.assert_agree(lambda f: jax.value_and_grad(loss_of(f)), operands(*names), **steps)

    @parameterized.parameters("w", "input_centre", "input_bias", "bias", "residual")
    def test_gradient_by_one_operand(self, name):
        by_one = lambda f: lambda a: jax.grad(lambda value: loss_of(f)(a | {name: value}))(a[name])
        self.assert_agree(by_one, operands(), **EVERYTHING)

    @parameterized.parameters((tuple(SHAPES),), (tuple(SHAPES)[:-1],))
    def test_second_derivatives(self, names):
        def second(f):
            grad = jax.grad(loss_of(f))
            norm = lambda a: sum(jnp.vdot(g, g) for g in grad(a).values())
            return lambda a: (jax.jvp(grad, [a], [a])[1], jax.grad(norm)(a))

        self.assert_agree(second, operands(*names), **EVERYTHING)

    def test_transpose_of_the_vjp(self):
        def twice_transposed(f):
            def tangents(arrays):
                out, pull_back = jax.vjp(f, arrays)
                return jax.linear_transpose(pull_back, out)((arrays,))

            return tangents

        self.assert_agree(twice_transposed, operands(*tuple(SHAPES)[:-1]), **EVERYTHING)

    @parameterized.parameters("x", "residual", "input_scale")
    def test_vmap(self, name):
        def mapped(f):
            both = lambda a: jax.vmap(lambda value: f(a | {name: value}))(jnp.stack([a[name], 2 * a[name]]))
            return jax.value_and_grad(loss_of(both))

        self.assert_agree(mapped, operands(), input_activation="relu")

    @parameterized.parameters(*DENSE)
    def test_derivatives_of_a_dense_layers_steps(self, name):
        def derivatives(f):
            grad = jax.grad(loss_of(f))
            norm = lambda a: sum(jnp.vdot(g, g) for g in grad(a).values())
            moved = lambda a: jax.jvp(f, [a], [a])[1]
            return lambda a: (
                jax.jvp(f, [a], [a]),
                jax.jvp(grad, [a], [a]),
                *(jax.grad(g)(a) for g in (norm, loss_of(moved))),
            )

        names, steps = DENSE[name]
        self.assert_agree(derivatives, dense_operands(names), **steps)

    @parameterized.parameters(*DENSE)
    def test_a_dense_layers_gradient_by_each_operand_alone_and_of_each_result(self, name):
        def each(f):
            by_one = lambda a, name: jax.grad(lambda value: loss_of(f)(a | {name: value}))(a[name])
            of_one = lambda a, i: jax.grad(loss_of(lambda a: [f(a)[i]]))(a)
            alone = [name for name in ("w", "input_residual", "input_factor", "excitation", "gain") if name in names]
            return lambda a: ([by_one(a, name) for name in alone], [of_one(a, i) for i in (1, 3)])

        names, steps = DENSE[name]
        self.assert_agree(each, dense_operands(names), **steps)

    @parameterized.parameters(("input_residual", False), ("x", True))
    def test_vmap_of_a_layer_that_gives_its_input(self, name, moments):
        def mapped(f):
            both = lambda a: jax.vmap(lambda value: f(a | {name: value}))(jnp.stack([a[name], 2 * a[name]]))
            return jax.value_and_grad(loss_of(both))

        self.assert_agree(mapped, dense_operands(JOIN), input_activation="relu", moments=moments, gives_input=True)

    def test_a_joins_backward_pass_is_one_piece_of_work(self):
        arrays, (_, steps) = dense_operands(JOIN), DENSE["a join, and a norm's correction"]
        out, pull_back = jax.vjp(lambda a: fused(a, **steps), arrays)
        eqns = jax.make_jaxpr(pull_back)(out).eqns
        (work,) = (eqn.params["work"] for eqn in eqns if any(var.aval.ndim > 1 for var in eqn.outvars))
        self.assertContainsSubset(["dy", "dh", "dsum", "dsquares"], work.operands)

    def test_vmap_over_x_stays_fused(self):
        arrays = operands("x", "w", "bias")
        jaxpr = jax.make_jaxpr(jax.vmap(lambda x: fused(arrays | {"x": x})))(arrays["x"][None])
        self.assertEqual(primitive_names(jaxpr), ["jconv_fused"])

    def test_backward_pass_saves_only_the_operands(self):
        arrays = operands("x", "w", "input_scale", "input_bias")
        _, pull_back = jax.vjp(lambda a: fused(a, input_activation="silu")[0], arrays)
        large = [leaf for leaf in jax.tree.leaves(pull_back) if leaf.shape == SHAPES["x"]]
        np.testing.assert_array_equal(large, [arrays["x"]])
        self.assertEqual(primitive_names(jax.make_jaxpr(pull_back)(arrays["x"])), ["jconv_fused_grads"])

    def test_checkpoint_writes_the_gate_only_when_it_recomputes(self):
        arrays, steps = operands("x", "w", "bias"), dict(activation="silu", moments=True)
        train = lambda f: jax.value_and_grad(lambda a: (jax.checkpoint(lambda a: f(a)[0])(a) ** 2).sum())
        self.assert_agree(train, arrays, **steps)
        _, found = sites.of_call(train(functools.partial(fused, **steps)), [arrays])
        results = [site.request.problem.work.results for site in found if site.used]
        self.assertEqual([names for names in results if "y" in names], [("y",), ("y", "z")])

    def test_export_with_a_symbolic_batch(self):
        arrays = operands(*tuple(SHAPES)[:-1])
        any_batch = arrays | {"x": jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 5, 6, 8"), "float32")}

        def exported(f):
            serialized = jax.export.export(jax.jit(f))(any_batch).serialize(vjp_order=1)
            return jax.value_and_grad(loss_of(jax.export.deserialize(serialized).call))

        self.assert_agree(exported, arrays, **EVERYTHING)

    def test_explain_lists_only_the_passes_that_are_used(self):
        only_dw = lambda arrays: jax.grad(loss_of(fused, input_activation="relu"))(arrays)["w"]
        rows = jconv.explain(only_dw, operands("x", "w"))
        self.assertEqual([row.op for row in rows if "nothing uses" not in row.reason], ["filter_grad"])

    @parameterized.parameters(jax.debug_nans, jax.debug_infs)
    def test_jaxs_debugging_modes_stop_at_a_convolution(self, mode):
        x, w = jnp.array([[[np.inf], [-np.inf], [0]]]), jnp.ones((2, 1, 1))
        plain = lambda x: lax.conv_general_dilated(x, w, (1,), "VALID", None, None, ("NWC", "WIO", "NWC"))
        for f in jconv.accelerate(plain), jax.jit(lambda x: jconv.conv(x, w)), lambda x: jconv.conv(x, w):
            with mode(True), self.assertRaises(FloatingPointError):
                f(x)

    def test_empty_batch(self):
        arrays = operands("x", "w", "input_bias", "bias")
        grads = jax.grad(loss_of(fused, moments=True))(arrays | {"x": arrays["x"][:0]})
        self.assertEqual(jax.tree.map(lambda g: float(jnp.abs(g).sum()), grads), dict.fromkeys(arrays, 0.0))

    @parameterized.parameters("Auto", "Explicit", "Manual")
    def test_sharded_batch(self, kind):
        arrays, steps = operands(*tuple(SHAPES)[:-1]), dict(input_activation="relu", activation="relu")
        loss = lambda f: lambda arrays: (f(arrays, **steps)[0] ** 2).sum()
        want = jax.grad(loss(with_lax))(arrays)
        axis_type = getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto"))
        specs = {name: jax.P("data") if name == "x" else jax.P() for name in arrays}
        f = loss(fused)
        if kind == "Manual":
            f = jax.shard_map(lambda a: lax.psum(loss(fused)(a), "data"), in_specs=(specs,), out_specs=jax.P())
        with jax.set_mesh(jax.make_mesh((min(2, jax.device_count()),), ("data",), (axis_type,))):
            got = jax.jit(jax.grad(f))(jax.device_put(arrays, specs))
        jax.tree.map(functools.partial(self.assert_close, rtol=2e-5), got, want)


class TypesTest(parameterized.TestCase):
    @parameterized.product(case=list(DENSE), w_dtype=["float16", "float32"])
    def test_each_primitive_has_the_types_of_its_composite(self, case, w_dtype):
        names, steps = DENSE[case]
        dtype = lambda name: w_dtype if name == "w" else "float16" if len(DENSE_SHAPES[name]) > 1 else "float32"
        arrays = {name: jnp.ones(DENSE_SHAPES[name], dtype(name)) for name in names}
        call = check_call(*(DENSE_SHAPES[name] for name in "xw"), (jnp.dtype("float16"),) * 2)
        layer = lambda arrays: primitives.convolve_fused(**arrays, spec=call.spec, options=call.options, **steps)
        both = lambda arrays: jax.vjp(layer, arrays)[1](jax.jvp(layer, [arrays], [arrays])[1])
        eqns = [eqn for eqn in jax.make_jaxpr(both)(arrays).eqns if eqn.primitive in FUSED]
        self.assertEqual({eqn.primitive for eqn in eqns}, set(FUSED))
        for eqn in eqns:
            composite = functools.partial(COMPOSITES[eqn.primitive], **eqn.params)
            want = jax.make_jaxpr(composite)(*(var.aval for var in eqn.invars)).out_avals
            self.assertEqual([var.aval for var in eqn.outvars], want)


if __name__ == "__main__":
    absltest.main()
