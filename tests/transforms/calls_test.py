"""Every primitive that holds a program is rewritten inside, or gets a warning."""

import contextlib
import functools
import importlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import compute_on, pallas
from jax.experimental.custom_partitioning import custom_partitioning

import jconv
import precision
from jconv.transforms.products import PRODUCTS
from tests.transforms.programs import WRAPPERS, RewriteTestCase, normal, ops, relative_error, with_derivative

pytestmark = pytest.mark.every_jax


def layer(x, w):
    return jax.nn.relu(lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC")) * GAINS + 1)


GAINS = np.linspace(0.5, 1, 4, dtype=np.float32)
linear = lambda x, w: lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))


def operands():
    return normal(0, 2, 6, 4), normal(1, 3, 4, 4) / 4


def _metadata(f):
    module = "xla_metadata" if jax.__version_info__ >= (0, 11) else "scheduling_groups"
    return importlib.import_module(f"jax.experimental.{module}").xla_metadata_call(f, note="kept")


def _on(kind):
    decorator = getattr(compute_on, "compute_on2", compute_on.compute_on)
    return lambda f: decorator(f, compute_type=kind, out_memory_spaces=jax.memory.Space.Device)


def _custom_vmap(f):
    g = jax.custom_batching.custom_vmap(f)
    g.def_vmap(lambda size, batched, x, w: (3 * jax.vmap(f, (0, None))(x, w), True))
    return g


def _run_state(f):
    def body(refs):
        refs[0][...] = f(refs[0][...], refs[1][...])

    return lambda x, w: pallas.run_state(body)((x, w))[0]


def _optimised_remat(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda *args: (f(*args), args), lambda args, dy: jax.vjp(f, *args)[1](3 * dy), optimize_remat=True)
    return g


def _linear_call(_):
    back = lambda w, dy: 3 * jax.linear_transpose(lambda x: linear(x, w), dy)(dy)[0]
    call = functools.partial(jax.custom_derivatives.linear_call, lambda w, x: linear(x, w), back)
    return lambda x, w: call(lax.stop_gradient(w), x) + w[0, 0]


def _root(f):
    return lambda x, w: lax.custom_root(lambda y: y - f(x, w), x, lambda g, y: y - g(y), lambda g, y: g(y))


def _solve(x, w):
    matvec = lambda v: v + linear(v, w) / 8
    iterate = lambda matvec, b: lax.fori_loop(0, 8, lambda _, v: v + b - matvec(v), b)
    return lax.custom_linear_solve(matvec, x, iterate, iterate)


def _uneven_loop(f):
    """Each example takes another number of steps."""
    one = lambda x, w, count: lax.fori_loop(0, count, lambda _, h: f(h, w), x)
    return lambda x, w: jax.vmap(one, (0, None, 0))(x[:, None], w, jnp.array([0, 2]))[:, 0]


def _twice_mapped(f):
    return lambda x, w: jax.vmap(_uneven_loop(f), (0, None))(jnp.stack([x, -x]), w)[1]


def _mapped(wrap):
    return lambda f: lambda x, w: jax.vmap(wrap(f), (0, None))(x[:, None], w)[:, 0]


def _sharded_custom_vjp(f):
    return WRAPPERS["shard_map"](WRAPPERS["custom_vjp"](lambda x, w: lax.pmean(f(x, w), "data")))


def _named(f):
    policy = jax.checkpoint_policies.save_only_these_names("h")
    return jax.checkpoint(lambda x, w: f(checkpoint_name(f(x, w), "h"), w), policy=policy)


def _forward(f):
    return lambda x, w: jax.jvp(f, (x, w), (x, w))


_reverse = functools.partial(with_derivative, "")
_value = lambda f: f

# A way to wrap a layer, the derivative that JAX can take of it, and a flag.
CALLS = {
    "composite": (lambda f: lax.composite(f, "my.layer"), _value, None),
    "metadata": (_metadata, _reverse, None),
    "compute_on": (_on("device"), _reverse, None),
    "custom_vmap": (_custom_vmap, _forward, None),
    "custom_vmap_rule": (_custom_vmap, _mapped(_value), None),
    "run_state": (_run_state, _forward, None),
    "optimised_remat": (_optimised_remat, _reverse, None),
    "linear_call": (_linear_call, _reverse, None),
    "custom_root": (_root, _reverse, None),
    "batched_while": (_uneven_loop, _forward, None),
    "twice_batched_while": (_twice_mapped, _value, None),
    "remat3": (jax.checkpoint, _reverse, "jax_remat3"),
    "remat3_names": (_named, _reverse, "jax_remat3"),
    "custom_vjp3": (WRAPPERS["custom_vjp"], _reverse, "jax_custom_vjp3"),
    "batched_custom_vjp3": (_mapped(WRAPPERS["custom_vjp"]), _reverse, "jax_custom_vjp3"),
    "scanned_custom_vjp3": (lambda f: WRAPPERS["scan"](WRAPPERS["custom_vjp"](f)), _reverse, "jax_custom_vjp3"),
    "recomputed_custom_vjp3": (lambda f: jax.checkpoint(WRAPPERS["custom_vjp"](f)), _reverse, "jax_custom_vjp3"),
    "sharded_custom_vjp3": (_sharded_custom_vjp, _reverse, "jax_custom_vjp3"),
    "optimised_remat3": (_optimised_remat, _reverse, "jax_custom_vjp3"),
    "custom_jvp3": (WRAPPERS["custom_jvp"], _reverse, "jax_custom_jvp3"),
}
BATCHED = {
    f"batched_{name}": (_mapped(WRAPPERS[name]), functools.partial(with_derivative, name), None)
    for name in WRAPPERS
    if name != "placing_jit"
}


@contextlib.contextmanager
def switched_on(flag):
    if not hasattr(jax.config, flag):
        raise absltest.SkipTest(f"this JAX has no {flag}")
    before = getattr(jax.config, flag)
    jax.config.update(flag, True)
    try:
        yield
    finally:
        jax.config.update(flag, before)


class Case(RewriteTestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(warnings.catch_warnings(action="error", category=UserWarning))

    def check(self, call, rewrite, inside=False):
        wrap, derivative, flag = call
        if flag:
            self.enterContext(switched_on(flag))
        f = wrap(layer)
        fast = rewrite(derivative(f)) if inside else derivative(rewrite(f))
        found, half = ops(fast, *operands(), named=PRODUCTS), rewrite is precision.autocast
        dtypes = {op.params["spec"].compute_dtype.name if "spec" in op.params else "lax's" for op in found}
        self.assertEqual(dtypes, {"float16" if half else "float32"})
        got, want = (jax.tree.leaves(jax.jit(g)(*operands())) for g in (fast, derivative(f)))
        for got_leaf, want_leaf in zip(got, want, strict=True):
            self.assertEqual(got_leaf.dtype, want_leaf.dtype)
            self.assertLess(relative_error(got_leaf, want_leaf), 4e-3 if half else 1e-5)


def frozen(f):
    return jconv.freeze(f, *operands())


class EnteredTest(Case):
    @parameterized.named_parameters((name, call) for name, call in CALLS.items())
    def test_autocast(self, call):
        self.check(call, precision.autocast)

    @parameterized.parameters(jconv.accelerate, frozen)
    def test_a_loop_whose_count_differs_by_example(self, rewrite):
        self.check(CALLS["batched_while"], rewrite)

    @parameterized.parameters(("composite", "my.layer"), ("metadata", "kept"))
    def test_xla_is_still_told(self, name, text):
        self.assertIn(text, jax.jit(precision.autocast(CALLS[name][0](layer))).lower(*operands()).as_text())

    def test_a_linear_solve_is_routed_but_not_rounded(self):
        self.check((lambda _: _solve, _reverse, None), jconv.accelerate)
        with self.assertWarnsRegex(UserWarning, "custom_linear_solve at calls_test.py.* stay in float32"):
            self.assertLess(relative_error(precision.autocast(_solve)(*operands()), _solve(*operands())), 1e-5)

    def test_jaxs_own_solvers_get_no_warning(self):
        a = normal(0, 4, 4) + 4 * jnp.eye(4)
        np.testing.assert_allclose(precision.autocast(jnp.linalg.inv)(a) @ a, np.eye(4), atol=1e-5)


@pytest.mark.long
class SweepTest(Case):
    @parameterized.named_parameters(
        (f"_{name}_{rewrite.__name__}_{inside}", call, rewrite, inside)
        for name, call in (CALLS | BATCHED).items()
        for rewrite in (jconv.accelerate, precision.autocast, frozen)
        for inside in (False, True)
    )
    def test_every_rewriter_on_either_side_of_the_derivative(self, call, rewrite, inside):
        self.check(call, rewrite, inside)


def _kernel(f):
    def kernel(x_ref, w_ref, y_ref):
        y_ref[...] = f(x_ref[...], w_ref[...])

    return lambda x, w: pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x, w)


def _partitioned(f):
    g = custom_partitioning(f)
    g.def_partition(partition=None, sharding_rule="a b c, d e f -> a b c")
    return g


SEALED = {
    "pallas_call": _kernel,
    "custom_partitioning": _partitioned,
    "call_exported": lambda f: jax.export.export(jax.jit(f))(*operands()).call,
    "compute_on": _on("device_host"),
}


class SealedTest(Case):
    @parameterized.product(name=list(SEALED), rewrite=[jconv.accelerate, precision.autocast])
    def test_only_a_product_out_of_reach_gets_a_warning(self, name, rewrite):
        with self.assertWarnsRegex(UserWarning, rf"the {name} at \w+.py:\d+ cannot be rewritten inside"):
            jax.eval_shape(rewrite(WRAPPERS["scan"](SEALED[name](linear))), *operands())
        jax.eval_shape(rewrite(SEALED[name](lambda x, w: 2 * x)), *operands())

    def test_freeze_warns_too(self):
        with self.assertWarnsRegex(UserWarning, "its convolutions stay lax's"):
            frozen(_kernel(linear))

    def test_full_precision_says_that_float32_is_meant(self):
        got = precision.autocast(precision.full_precision(_kernel(linear)))(*operands())
        self.assertLess(relative_error(got, linear(*operands())), 1e-6)


if __name__ == "__main__":
    absltest.main()
