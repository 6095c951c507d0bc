"""What `jit` accepts the wrappers accept, and they free, cache and pickle as it does."""

import dataclasses
import functools
import gc
import pickle
import subprocess
import sys
import warnings
import weakref
from unittest import mock

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import checkify, io_callback

import jconv
import precision
from jconv import versions
from tests.transforms.programs import WRAPPERS, RewriteTestCase, normal, relative_error, with_derivative

REWRITERS = jconv.accelerate, precision.autocast


def layer(x, w):
    return jnp.tanh(lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), 4) + 1)


def operands():
    return normal(0, 2, 6, 4), normal(1, 3, 1, 4) / 2


def _refs(x, w):
    total = jax.new_ref(jnp.zeros_like(x))

    def step(h, _):
        total[...] += lax.cond(h.sum() < 1e9, layer, lambda h, w: h + total[...], h, w)
        return layer(h, w), None

    lax.scan(step, x, length=2)
    lax.while_loop(lambda i: i < 1, lambda i: total.__setitem__(..., layer(total[...], w)) or i + 1, 0)
    return total[...]


def _tokens(x, w):
    barrier = lax.optimization_barrier if jax.__version_info__ >= (0, 11) else tuple  # 0.10's cannot lower a token.
    through = lambda token, h: barrier((lax.after_all(token), layer(h, w)))
    return jax.checkpoint(through)(*through(lax.create_token(), x))[1]


def _keys(x, w):
    def step(key, h):
        key, mine = lax.optimization_barrier(jax.random.split(key))
        return key, layer(h[None], w) * jax.random.bernoulli(mine, 0.5, h.shape)

    key, y = lax.scan(step, closed_over_key(), x)
    return y, jax.random.key_data(key) % 2


closed_over_key = functools.cache(lambda: jax.jit(jax.random.key).lower(0).compile()(0))


def _float0(x, w):
    f = jax.checkpoint(lambda x, i: layer(x, w)[i].sum())
    value, (dx, zero) = jax.value_and_grad(f, (0, 1), allow_int=True)(x, jnp.array(1))
    dx, _ = lax.optimization_barrier((layer(dx, w), zero))
    return value, dx


def _callbacks(x, w):
    def step(h, _):
        jax.debug.callback(lambda h: None, h, ordered=True)
        return io_callback(np.negative, jax.ShapeDtypeStruct(h.shape, h.dtype), layer(h, w), ordered=True), None

    return lax.scan(step, x, length=2)[0]


def _no_results(x, w):
    lax.cond(x.sum() > 0, lambda: jax.debug.callback(lambda h: None, layer(x, w)), lambda: None)
    lax.scan(lambda _, h: (None, None), None, layer(x, w))
    return lax.scan(lambda h, _: (layer(h, w), h), x, length=0)[0]


def _long_chain(x, w):
    return layer(functools.reduce(lambda h, i: (h + x, -h, h * 0.999)[i % 3], range(1200), layer(x, w)) / 64, w)


PROGRAMS = {
    "refs": _refs,
    "tokens": _tokens,
    "keys": _keys,
    "float0": _float0,
    "callbacks": _callbacks,
    "no_results": _no_results,
    "complex": lambda x, w: jnp.abs(layer(x, w) * np.complex64(1j) + jnp.asarray(np.complex64(2)).astype("complex64")),
    "weak_carry": lambda x, w: lax.while_loop(lambda s: s < 1, lambda s: s + jnp.square(layer(x, w)).sum(), 0.0),
    "checks": lambda x, w: checkify.checkify(layer, checkify.float_checks)(x, w)[1],
    "long_chain": _long_chain,
}
MODES = {
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "disable_jit": jax.disable_jit,
    "checking_leaks": jax.checking_leaks,
    "enable_checks": lambda: jax.enable_checks(True),
    "debug_key_reuse": lambda: jax.debug_key_reuse(True),
    "x64": lambda: jax.enable_x64(True),
    "strict_dtypes": lambda: jax.numpy_dtype_promotion("strict"),
    "strict_ranks": lambda: jax.numpy_rank_promotion("raise"),
    "transfer_guard": lambda: jax.transfer_guard("disallow"),
    "compile_time_eval": jax.ensure_compile_time_eval,
}


def nested(x, w, gain):
    inner = WRAPPERS["custom_vjp"](lambda x, w: layer(x, w)[np.array([1, 1])] * gain)
    return WRAPPERS["scan"](WRAPPERS["custom_jvp"](layer))(inner(x, w), w)


class Case(RewriteTestCase):
    def check_program(self, name, rewrite):
        closed_over_key()
        got, want = rewrite(PROGRAMS[name])(*operands()), jax.jit(PROGRAMS[name])(*operands())
        self.assertLess(relative_error(got, want), 2e-2 if name == "long_chain" else 3e-3)

    def check_mode(self, mode, rewrite):
        gain, args = jnp.full((1, 1, 4), 0.5), operands()
        f = lambda x, w: nested(x, w, gain)
        want = jax.jit(with_derivative("", f))(*args)
        with MODES[mode]():
            gradient = with_derivative("", rewrite(f))
            got = (jax.jit(gradient) if mode == "transfer_guard" else gradient)(*args)
        self.assertLess(relative_error(got, want), 5e-3)


class AcceptsTest(Case):
    @parameterized.parameters(*PROGRAMS)
    def test_program(self, name):
        self.check_program(name, precision.autocast)

    def test_transfer_guard(self):
        self.check_mode("transfer_guard", precision.autocast)

    @parameterized.parameters(*REWRITERS)
    def test_odd_arguments_and_results(self, rewrite):
        def f(ref, key, token, zero, w):
            ref[...] = layer(ref[...], w)
            return key, lax.after_all(token), zero

        x, w = operands()
        ref, zero = jax.new_ref(x), np.zeros(2, jax.dtypes.float0)
        with warnings.catch_warnings(action="error", category=UserWarning):
            rewrite(f)(ref, jax.random.key(0), lax.create_token(), zero, w)
        self.assertLess(relative_error(ref[...], layer(x, w)), 2e-3)

    @parameterized.parameters(*REWRITERS)
    def test_a_symbolic_batch_through_a_loop(self, rewrite):
        f = WRAPPERS["while"](lambda x, w: layer(x, w)[::-1] / x.shape[0] * 2)
        x, w = operands()
        batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6, 4"), jnp.float32)
        exported = jax.export.export(jax.jit(rewrite(f)), platforms=[self.platform])(batch, w)
        self.assertLess(relative_error(exported.call(x, w), f(x, w)), 2e-3)


@pytest.mark.long
class AcceptsSweepTest(Case):
    @parameterized.parameters(*PROGRAMS)
    def test_program(self, name):
        self.check_program(name, jconv.accelerate)
        self.check_program(name, lambda f: jconv.freeze(precision.autocast(f), *operands()))

    @parameterized.product(mode=list(MODES), rewrite=REWRITERS)
    def test_mode(self, mode, rewrite):
        self.check_mode(mode, rewrite)


@pytest.mark.every_jax
class FreesTest(parameterized.TestCase):
    @parameterized.product(rewrite=REWRITERS, differentiate=[False, True])
    def test_what_a_dropped_function_closed_over(self, rewrite, differentiate):
        def use_and_drop():
            x, w = operands()
            ruled = WRAPPERS["custom_vjp"](lambda x: layer(x, w))
            fast = rewrite(lambda x: jax.nn.gelu(layer(ruled(x), w)[np.array([0, 0])]).sum())
            (jax.grad(fast) if differentiate else fast)(x)
            return weakref.ref(w)

        alive = use_and_drop()
        gc.collect()
        self.assertIsNone(alive())


@dataclasses.dataclass
class Config:
    factor: int = 2


class RecompilingTest(parameterized.TestCase):
    def messages(self, f, argument, around=lambda run: run, rewrite=precision.autocast):
        fast = rewrite(f)
        with warnings.catch_warnings(record=True, action="always") as caught:
            around(lambda: [fast(jnp.ones(()), argument(i)) for i in range(10)])()
        self.assertContainsSubset({warning.filename for warning in caught}, {__file__})
        return [str(warning.message) for warning in caught]

    @parameterized.parameters(
        (lambda _: Config(), r"an unhashable Config; .*frozen=True"),
        (lambda _: {1}, "an unhashable set"),
        (lambda step: step / 2, r"a Python float .* pass jnp.asarray\(3.5\)"),
        (lambda _: lambda: 1, "keeps getting another function"),
    )
    def test_gets_one_warning_with_the_fix(self, argument, message):
        for rewrite in precision.autocast, lambda f: jconv.freeze(f, jnp.ones(()), None):
            (got,) = self.messages(lambda x, _: x, argument, rewrite=rewrite)
            self.assertRegex(got, message)

    def test_freeze_reads_an_unhashable_argument_on_every_call(self):
        config = Config()
        frozen = jconv.freeze(lambda x, config: x * config.factor, jnp.ones(()), config)
        config.factor = 3
        self.assertEqual(frozen(jnp.ones(()), config), 3)

    def test_flags_get_none_and_nor_do_calls_inside_one_jit(self):
        self.assertEmpty(self.messages(lambda x, _: x, lambda i: (i % 2 == 0, "a")))
        self.assertEmpty(self.messages(lambda x, _: x, lambda _: Config(), around=jax.jit))


LOADER = """
import pickle, sys, jax.numpy as jnp, precision
fast, accelerated, exact, step, optimizer, policy = pickle.load(sys.stdin.buffer)
x = jnp.full((2, 2), 1025.0)
assert policy == precision.Policy("bfloat16", keep="head")
assert precision.explain(fast, x)[0].compute_dtype == jnp.bfloat16
assert optimizer.update(grads=x, state=optimizer.init(x))[0][0, 0] == -1025
print(*(int(f(x)[0, 0]) for f in (fast, accelerated, precision.autocast(exact, policy))))
print(step(precision.LossScale(1), x)[0])
"""


class PicklingTest(absltest.TestCase):
    def test_used_wrappers_work_in_another_process(self):
        w, policy = jnp.eye(2), precision.Policy("bfloat16", keep="head")
        f = lambda x: x @ w
        fast, accelerated = precision.autocast(f, dtype="bfloat16"), jconv.accelerate(f)
        fast(w), accelerated(w)
        step = precision.value_and_grad(lambda x: fast(x).sum())
        things = fast, accelerated, precision.full_precision(f), step, precision.skip_nonfinite(optax.sgd(1.0)), policy
        done = subprocess.run([sys.executable, "-c", LOADER], input=cloudpickle.dumps(things), capture_output=True)
        self.assertEqual(done.stdout.split(), [b"1024", b"1025", b"1025", b"4096.0"], done.stderr.decode())

    def test_a_policy_needs_only_pickle(self):
        policy = precision.Policy(deny=["div"], keep="head")
        self.assertEqual(pickle.loads(pickle.dumps(policy)), policy)


class VersionsTest(absltest.TestCase):
    def test_a_plugin_without_cudnn(self):
        plugin = mock.Mock(
            **{"cuda_runtime_get_version.return_value": 13010, "cudnn_get_version.side_effect": SystemError}
        )
        self.addCleanup(versions._cuda_and_cudnn.cache_clear)
        versions._cuda_and_cudnn.cache_clear()
        with mock.patch.dict(sys.modules, {"jax_cuda13_plugin._versions": plugin}):
            found = versions.of_libraries("cuda")
        self.assertEqual((found["cuda"], found["cudnn"]), ("13.1", None))


if __name__ == "__main__":
    absltest.main()
