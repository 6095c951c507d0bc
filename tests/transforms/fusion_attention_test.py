"""Attention that a model writes out. With a card, these run cuDNN's kernel; without one, what it stands for."""

import functools
import sys
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax.interpreters import mlir

import jconv
import precision
from jconv.algorithms import Device
from jconv.primitives import attention, trio
from tests import cases, libraries
from tests.transforms.fusions import results, walk
from tests.transforms.programs import normal, relative_error

B, T, N, H = 2, 64, 2, 16
_TOLERANCE = {"float16": 3e-3, "bfloat16": 2e-2}
_HAS_CUDNN = (Device.of().compute_capability or (0, 0)) >= (8, 0)


def _operands(length=T, width=H):
    """One row of the mask is all false, and another starts with many."""
    mask = np.random.default_rng(0).random((B, 1, length, length)) < 0.7
    mask[0, 0, 3], mask[1, 0, 5, :-2] = False, False
    arrays = {name: normal(seed, B, length, N, width) for seed, name in enumerate("qkv")}
    return arrays | dict(bias=normal(3, 1, N, length, length), gain=1 + normal(4, N, 1, 1) / 4), mask


def _by_hand(steps, after=lambda weights: weights, axis=-1):
    def f(a, mask):
        q, k, v = (a[name].swapaxes(1, 2) for name in "qkv")
        return after(jax.nn.softmax(steps(q @ k.mT / jnp.sqrt(q.shape[-1]), a, mask), axis)) @ v

    return f


def _where(steps=lambda s, a, mask: s):
    """Its mask is given to the softmax, which makes zeros of a row that is wholly masked."""

    def f(a, mask):
        q, k, v = (a[name].swapaxes(1, 2) for name in "qkv")
        return jax.nn.softmax(steps(q @ k.mT / 4, a, mask), where=mask) @ v

    return f


def _zeroed(hide, zero):
    return lambda a, mask: _by_hand(lambda s, a, mask: hide(mask, s), lambda w: jnp.where(zero(mask), w, 0))(a, mask)


def _equinox(a, mask):
    attend = libraries.require("equinox").nn._attention.dot_product_attention
    return jax.vmap(jax.vmap(attend, (1, 1, 1, None), 1))(a["q"], a["k"], a["v"], mask[:, 0])


def _qkv(a):
    return a["q"], a["k"], a["v"]


_plain = _by_hand(lambda s, a, mask: s)
_flax = lambda a, mask: nn.dot_product_attention(*_qkv(a), a["bias"], mask)
FORMS = {
    "by hand": _plain,
    "Flax": lambda a, mask: nn.dot_product_attention(*_qkv(a)),
    "Flax, with a bias and a mask": _flax,
    "Equinox": _equinox,
    "jax.nn": lambda a, mask: jax.nn.dot_product_attention(*_qkv(a)),
    "jax.nn, causal and masked": lambda a, mask: jax.nn.dot_product_attention(*_qkv(a), None, mask, is_causal=True),
    "shared keys": lambda a, mask: jax.nn.dot_product_attention(a["q"], a["k"][:, :, :1], a["v"][:, :, :1], a["bias"]),
    "fewer keys": lambda a, mask: nn.dot_product_attention(a["q"], a["k"][:, :32], a["v"][:, :32]),
    "an odd length": lambda a, mask: nn.dot_product_attention(*(x[:, :49] for x in _qkv(a))),
    "no batch": lambda a, mask: nn.dot_product_attention(*(x[0] for x in _qkv(a))),
    "one head": lambda a, mask: jax.nn.softmax(a["q"][0, :, 0] @ a["k"][0, :, 0].T / 4) @ a["v"][0, :, 0],
    "a mask of keys": _by_hand(lambda s, a, mask: jnp.where(~mask[:, :, :1], -jnp.inf, s)),
    "a mask of -1e4": _by_hand(lambda s, a, mask: jnp.where(mask, s, -1e4)),
    "a mask of -1e9, then a bias": _by_hand(lambda s, a, mask: jnp.where(mask, s, -1e9) + a["bias"]),
    "a bias for each image": _by_hand(lambda s, a, mask: s - a["bias"].reshape(B, 1, T, T)),
    "where=": _where(),
    "where=, and a bias": _where(lambda s, a, mask: s + a["bias"]),
    "where=, after the same mask": _where(lambda s, a, mask: jnp.where(mask, s, -jnp.inf)),
    "where=, of queries": lambda a, mask: _where()(a, mask[..., :1]),
    "hidden weights set to zero": _zeroed(lambda mask, s: jnp.where(mask, s, -jnp.inf), lambda mask: mask),
    "a learned scale": _by_hand(lambda s, a, mask: a["gain"] * s),
}
MISSES = {
    "dropout": (_by_hand(lambda s, a, mask: s, lambda weights: weights * (np.arange(T) % 2)), "dropout"),
    "other weights set to zero": (_zeroed(lambda mask, s: jnp.where(mask, s, -jnp.inf), jnp.flip), "dropout"),
    "zeros after a finite mask": (_zeroed(lambda mask, s: jnp.where(mask, s, -1e9), lambda mask: mask), "dropout"),
    "zeros without a mask": (_zeroed(lambda mask, s: s, lambda mask: mask), "dropout"),
    "a soft cap": (_by_hand(lambda s, a, mask: jnp.tanh(s)), "not a product with only"),
    "a mask of zeros": (_by_hand(lambda s, a, mask: jnp.where(mask, s, 0)), "not a product with only"),
    "a softmax over queries": (_by_hand(lambda s, a, mask: s, axis=-2), "do not pair"),
    "a scale for each key": (_by_hand(lambda s, a, mask: s * a["bias"][0, 0, 0]), "for each key"),
    "a scaled mask": (_by_hand(lambda s, a, mask: jnp.where(mask, s, -1e4) / 1e4), "scaled after"),
    "a mask of -1e4 and a bias": (_by_hand(lambda s, a, mask: jnp.where(mask, s, -1e4) + a["bias"]), "as low as"),
    "symmetric logits": (_by_hand(lambda s, a, mask: s.mT + s), "twice"),
    "doubled logits": (_by_hand(lambda s, a, mask: s + s), "twice"),
    "a pin": (_by_hand(lambda s, a, mask: precision.full_precision(jnp.multiply)(s, 2)), "pinned"),
    "few keys": (lambda a, mask: nn.dot_product_attention(*(x[:, :8] for x in _qkv(a))), "fewer than 32"),
    "narrow heads": (lambda a, mask: nn.dot_product_attention(*(x[..., :4] for x in _qkv(a))), "multiple of 8"),
}


def _count(f, *args):
    return sum(op.name == "jconv_attention" for op in walk(f, *args))


def _reasons(f, *args):
    return " ".join(miss.reason for miss in jconv.explain(f, *args).misses if miss.pattern == "attention")


class _TestCase(parameterized.TestCase):
    def setUp(self):
        self.enterContext(jconv.options(target=None if _HAS_CUDNN else "sm_90"))
        self.enterContext(jax.default_matmul_precision("highest"))  # Or a card computes the reference in TF32.

    def assert_near(self, got, want, dtype="float16"):
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            self.assertEqual(a.shape, b.shape)
            self.assertLess(relative_error(a, b) if np.any(b) else np.abs(a).max(), _TOLERANCE[dtype])


class AttentionTest(_TestCase):
    @parameterized.parameters(
        [(name, "float16") for name in FORMS] + [(name, "bfloat16") for name in FORMS if cases.ON_GPU or "Flax" in name]
    )
    def test_values_and_gradients(self, name, dtype):
        fast, args = precision.autocast(FORMS[name], dtype=dtype), _operands()
        self.assertEqual(_count(fast, *args), 1, _reasons(fast, *args))
        self.assert_near(results(fast, *args), results(FORMS[name], *args), dtype)

    @parameterized.product(name=("Flax, with a bias and a mask", "Equinox", "jax.nn", "where="), has_rule=(False, True))
    @pytest.mark.every_jax
    def test_with_and_without_jaxs_rule_for_the_softmax(self, name, has_rule):
        self.enterContext(jax.softmax_custom_jvp(has_rule))
        fast, args = precision.autocast(FORMS[name]), _operands()
        self.assertEqual(_count(fast, *args), 1, _reasons(fast, *args))
        self.assert_near(results(fast, *args), results(FORMS[name], *args))

    @parameterized.parameters(False, True)
    @pytest.mark.every_jax
    def test_a_softmax_that_is_pinned_or_has_a_users_rule_is_left(self, has_rule):
        self.enterContext(jax.softmax_custom_jvp(has_rule))
        straight_through = jax.custom_jvp(lambda s: jax.nn.softmax(s))
        straight_through.defjvps(lambda ds, weights, s: ds)
        attend = lambda softmax: lambda a: softmax(a["q"][0, :, 0] @ a["k"][0, :, 0].T) @ a["v"][0, :, 0]
        forms = jax.nn.softmax, straight_through, precision.full_precision(jax.nn.softmax)
        self.assertEqual([_count(precision.autocast(attend(form)), _operands()[0]) for form in forms], [1, 0, 0])

    @parameterized.parameters("Flax, with a bias and a mask", "jax.nn, causal and masked")
    def test_a_model_cast_by_hand(self, name):
        f = lambda a, mask: FORMS[name](jax.tree.map(lambda x: x.astype(jnp.bfloat16), a), mask)
        self.assertEqual(_count(jconv.accelerate(f), *_operands()), 1)
        self.assert_near(results(jconv.accelerate(f), *_operands()), results(FORMS[name], *_operands()), "bfloat16")

    @parameterized.parameters(*MISSES)
    def test_a_near_miss_is_left_and_explained(self, name):
        fast = precision.autocast(MISSES[name][0])
        self.assertEqual(_count(fast, *_operands()), 0)
        self.assertIn(MISSES[name][1], _reasons(fast, *_operands()))

    def test_it_is_left_where_there_is_no_such_kernel(self):
        self.assertIn("both in float16", _reasons(jconv.accelerate(_plain), *_operands()))
        self.assertIn("odd number", _reasons(precision.autocast(_flax), *_operands(49)))
        for keywords in dict(target="sm_75"), dict(deterministic=True):
            with jconv.options(**keywords):
                self.assertIn("cuDNN's kernel needs", _reasons(precision.autocast(_plain), *_operands()))
        with jconv.options(target=None), jax.default_device(jax.devices("cpu")[0]):
            self.assertEqual(_count(precision.autocast(_plain), *_operands()), 0)

    @parameterized.product(fill=(-1e9, float(np.finfo(np.float32).min), -np.inf), is_added=(False, True))
    def test_a_row_that_is_wholly_masked(self, fill, is_added):
        f = _by_hand(lambda s, a, mask: s + jnp.where(mask, 0, fill) if is_added else jnp.where(mask, s, fill))
        got, want = (np.asarray(jax.jit(g)(*_operands())) for g in (precision.autocast(f), f))
        self.assertEqual(np.isnan(want[0, :, 3]).all(), fill == -np.inf)
        np.testing.assert_allclose(got, want, atol=5e-3)

    @pytest.mark.every_jax
    def test_rows_of_a_softmax_with_where(self):
        """One is wholly masked, and holds NaN. The bias hides all that the mask keeps of another."""
        f, (a, mask) = FORMS["where=, and a bias"], _operands()
        a["q"], a["bias"] = a["q"].at[0, 3].set(np.nan), a["bias"].at[0, 0, 5, -2:].set(-np.inf)
        self.assertEqual(_count(precision.autocast(f), a, mask), 1)
        got, want = (np.asarray(jax.jit(g)(a, mask)) for g in (precision.autocast(f), f))
        np.testing.assert_array_equal(got[0, :, 3], 0)
        self.assertTrue(np.isnan(want[1, 0, 5]).all())
        np.testing.assert_allclose(got, want, atol=5e-3)

    def test_a_sum_under_another_mask_is_no_softmax(self):
        def f(a, mask):
            q, k, v = (a[name].swapaxes(1, 2) for name in "qkv")
            powers = jnp.exp(jnp.where(mask, q @ k.mT / 4, -jnp.inf))
            return powers / powers.sum(-1, keepdims=True, where=np.arange(T) > 3) @ v

        self.assertEqual(_count(precision.autocast(f), *_operands()), 0)

    @parameterized.product(fill=(-1e4, -1e6, -1e9), is_masked_first=(False, True))
    def test_rows_that_a_mask_and_a_bias_hide_between_them(self, fill, is_masked_first):
        causal, padded = lambda s: jnp.where(np.tri(T, dtype=bool), s, fill), lambda s: s + fill * (jnp.arange(T) < 8)
        hidden = lambda s: padded(causal(s)) if is_masked_first else causal(padded(s))
        f = _by_hand(lambda s, a, mask: hidden(s.astype("float32")), lambda weights: weights.astype("float16"))
        a = jax.tree.map(lambda x: x.astype("float16"), _operands()[0])
        self.assertEqual(_count(jconv.accelerate(f), a, None), fill == -1e9)
        self.assert_near(*(jax.jit(g)(a, None) for g in (jconv.accelerate(f), f)))

    def test_a_nan_reaches_the_same_outputs(self):
        a, mask = _operands()
        a["q"], a["v"] = a["q"].at[0, 1, 0, 0].set(np.nan), a["v"].at[1, 2, 1, 3].set(np.nan)
        np.testing.assert_allclose(*(jax.jit(f)(a, mask) for f in (precision.autocast(_plain), _plain)), atol=5e-3)

    @parameterized.parameters(
        "Flax, with a bias and a mask", "jax.nn, causal and masked", "a mask of keys", "grouped", "where="
    )
    def test_a_mask_hides_a_nan_in_a_key(self, name):
        grouped = lambda a, mask: jax.nn.dot_product_attention(a["q"], a["k"][:, :, :1], a["v"][:, :, :1], None, mask)
        f, (a, mask) = FORMS.get(name, grouped), _operands()
        a["k"], mask[1, :, 0, 40] = a["k"].at[1, 40, 0, 3].set(np.nan), False
        got, want = (jax.jit(g)(a, mask) for g in (precision.autocast(f), f))
        self.assertEqual(np.isnan(want).any(), name != "a mask of keys")
        np.testing.assert_allclose(got, want, atol=5e-3)

    def test_padding_may_hold_keys_whose_logits_outweigh_any_bias(self):
        f, (a, _) = _by_hand(lambda s, a, mask: jnp.where(mask, s, -1e9)), _operands()
        a["k"], mask = a["k"].at[:, 50:].set(6e4), np.arange(T) < 50
        self.assertEqual(_count(precision.autocast(f), a, mask), 1)
        self.assert_near(*(jax.jit(g)(a, mask) for g in (precision.autocast(f), f)))

    def test_a_mask_need_not_be_split_as_the_batch_is(self):
        if jax.device_count() < 2:
            self.skipTest("needs two devices")
        a, mask = _operands()
        f = _by_hand(lambda s, a, mask: jnp.where(mask, s, -1e9))
        want = jax.jit(f)(a, mask)
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2])):
            split = jax.device_put({name: a[name] for name in "qkv"}, jax.P("data"))
            self.assertEqual(_count(precision.autocast(f), split, mask), 1)
            got = jax.device_get(jax.jit(precision.autocast(f))(split, mask))
        self.assert_near(got, want)

    def test_forward_mode_and_second_derivatives(self):
        a, mask = _operands()
        direction = jax.tree.map(lambda x: normal(7, *x.shape), a)

        def derivatives(f):
            loss = lambda a: (f(a, mask) ** 2).sum()
            along = lambda a: sum(jax.tree.leaves(jax.tree.map(jnp.vdot, jax.grad(loss)(a), direction)))
            moved = lambda g: jax.jvp(g, [a], [direction])[1]
            return moved(lambda a: f(a, mask)), moved(jax.grad(loss)), jax.grad(along)(a)

        self.assert_near(*(jax.jit(derivatives, static_argnums=0)(f) for f in (precision.autocast(_flax), _flax)))

    def test_gradients_of_each_sample(self):
        a, mask = _operands()

        def each(f):
            grad = jax.grad(lambda a, q: (f(a | {"q": q}, mask) ** 2).sum(), (0, 1))
            return jax.jit(jax.vmap(grad, (None, 1)))(a, normal(5, B, 3, T, N, H))

        self.assert_near(each(precision.autocast(_flax)), each(_flax))

    def test_without_jit(self):
        grad = lambda f: jax.grad(lambda a, mask: (f(a, mask) ** 2).sum())(*_operands())
        self.assert_near(grad(precision.autocast(_plain)), grad(_plain))

    @pytest.mark.every_jax
    def test_export_to_lax_and_a_second_autocast(self):
        fast, args = precision.autocast(_flax), _operands()
        exported = jax.export.export(jax.jit(fast), platforms=["cpu", "cuda"])(*args)
        self.assertNotIn("cudnn", exported.mlir_module())
        self.assertEqual(_count(jconv.to_lax(fast), *args), 0)
        again = precision.autocast(fast), jconv.freeze(fast, *args)
        self.assertEqual([_count(f, *args) for f in again], [1, 1])
        for f in exported.call, jconv.to_lax(fast), *again:
            self.assert_near(jax.jit(f)(*args), jax.jit(_flax)(*args))


def _forward_stand_in(q, k, v, bias, *_, scale, variadic_args, **__):
    return trio.MEANINGS[attention.attention_p](q, k, v, *[bias] * variadic_args[0], scale=scale)


def _backward_stand_in(q, k, v, bias, *rest, scale, variadic_args, **_):
    """It relies on the forward pass's results, as the kernel does."""
    q, k, v, bias, log_sums, y, dy = (x.astype(jnp.float32) for x in (q, k, v, bias, *rest[-3:]))
    logits = scale * jnp.einsum("bthd,bshd->bhts", q, k) + (bias if variadic_args[0] else 0)
    weights = jnp.exp(logits - log_sums[..., None])
    ds = weights * (jnp.einsum("bthd,bshd->bhts", dy, v) - (y * dy).sum(-1).mT[..., None])
    dq, dk = scale * jnp.einsum("bhts,bshd->bthd", ds, k), scale * jnp.einsum("bhts,bthd->bshd", ds, q)
    grads = [dq, dk, jnp.einsum("bhts,bthd->bshd", weights, dy), *[ds.sum(0, keepdims=True)] * variadic_args[1]]
    return [grad.astype(rest[-1].dtype) for grad in grads]


class KernelTest(_TestCase):
    """The calls to cuDNN. Without a card they are lowered but not run, or run on the CPU by stand-ins."""

    def setUp(self):
        super().setUp()
        if not _HAS_CUDNN:  # JAX asks for cuDNN's version as it traces, and has no public way to be told one.
            self.jax_cudnn = sys.modules["jax._src.cudnn.fused_attention_stablehlo"]
            self.enterContext(mock.patch.object(self.jax_cudnn, "check_cudnn_version", lambda: 91400))
            self.enterContext(
                mock.patch.object(attention, "Device", mock.Mock(of=lambda _: Device("cuda", None, (9, 0))))
            )

    def use_stand_ins(self):
        for name, stand_in in ("fwd", _forward_stand_in), ("bwd", _backward_stand_in):
            primitive = getattr(self.jax_cudnn, f"_dot_product_attention_{name}_p_wrapper")
            self.enterContext(mock.patch.object(primitive, "impl", mock.Mock(wraps=stand_in)))
            self.addCleanup(primitive.impl.assert_called)
        for primitive in attention.attention_p, attention.grads_p:
            mlir.register_lowering(primitive, functools.partial(attention._lower_for_cuda, primitive), "cpu")
            self.addCleanup(mlir.register_lowering, primitive, mlir.lower_fun(trio.MEANINGS[primitive]), "cpu")

    @parameterized.parameters("by hand", "Flax, with a bias and a mask", "jax.nn, causal and masked", "shared keys")
    def test_a_gradient_is_two_calls(self, name):
        a, mask = _operands()
        grad = jax.grad(lambda q: (precision.autocast(FORMS[name])(a | {"q": q}, mask) ** 2).sum())
        text = jax.jit(grad).trace(a["q"]).lower(lowering_platforms=("cuda",)).as_text()
        counts = [text.count(word) for word in ("@__cudnn$fmha", "SoftmaxBackward", "dot_general")]
        self.assertEqual(counts, [2, 1, "mask" in name])  # That product finds the queries that see a NaN.

    @parameterized.product(kind=("one device", "Explicit", "Auto", "Manual"), has_mask=(False, True))
    def test_each_device_takes_its_batch(self, kind, has_mask):
        if not _HAS_CUDNN:
            self.use_stand_ins()
        if kind != "one device" and jax.device_count() < 2:
            self.skipTest("needs two devices")
        a, mask = _operands()
        f = lambda a, mask: nn.dot_product_attention(*_qkv(a), *((None, mask) if has_mask else (a["bias"],)))
        step = lambda f: jax.jit(jax.value_and_grad(lambda *args: (f(*args) ** 2).sum()))
        want, fast = step(f)(a, mask), precision.autocast(f)
        if kind != "one device":
            types = (getattr(jax.sharding.AxisType, "Explicit" if kind == "Manual" else kind),)
            self.enterContext(jax.set_mesh(jax.make_mesh((2,), ("data",), types, devices=jax.devices()[:2])))
            specs = {name: jax.P("data") if name in "qkv" else jax.P() for name in a}, jax.P("data")
            a, mask = jax.device_put((a, mask), specs)
            fast = jax.shard_map(fast, in_specs=specs, out_specs=jax.P("data")) if kind == "Manual" else fast
        compiled = step(fast).lower(a, mask).compile()
        self.assertNotIn("all-gather", compiled.as_text())
        self.assert_near(*jax.device_get((compiled(a, mask), want)))


if __name__ == "__main__":
    absltest.main()
