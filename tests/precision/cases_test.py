"""Programs that go wrong when everything is cast to half, each with others of its kind."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from jax import lax

import precision
from tests.transforms.programs import ops

I = np.eye(2, dtype=np.float32)  # noqa: E741
ONE = np.ones((1, 1), np.float32)


def array(values):
    return np.array(values, np.float32)


class CasesTest(parameterized.TestCase):
    def assert_gives(self, f, args, want, atol=1e-3):
        """`f` is right under autocast, and not because its product stayed in float32."""
        fast = precision.autocast(f)
        self.assertIn(jnp.float16, [op.inputs[0].aval.dtype for op in ops(fast, *args, named={"dot_general"})])
        # XLA may skip a rounding, which would hide a fault.
        got = jax.jit(fast, compiler_options={"xla_allow_excess_precision": False})(*args)
        np.testing.assert_allclose(np.array(got), want, atol=atol, rtol=0)

    @parameterized.named_parameters(
        ("added", lambda size: size + 1e-8),
        ("floor", lambda size: jnp.maximum(size, 1e-8)),
        ("clipped", lambda size: jnp.clip(size, 1e-12)),
        ("selected", lambda size: jnp.where(size == 0, 1e-20, size)),
        ("array", lambda size: size + np.full((2, 1), 1e-8, np.float32)),
        ("computed", lambda size: size + jnp.full((2, 1), 1e-4) * 1e-4),
        ("finfo", lambda size: size + jnp.finfo(size.dtype).tiny),
    )
    def test_an_epsilon_is_not_flushed_to_zero(self, guard):
        def f(w, x):
            h = x @ w
            return h / guard(abs(h).max(-1, keepdims=True))

        args, want = (I, array([[0, 0], [3, 4]])), [[0, 0], [0.75, 1]]
        self.assert_gives(f, args, want)
        self.assert_gives(lambda w, x: f(w, x) @ w, args, want)

    @parameterized.named_parameters(
        ("where", lambda h, m: jnp.where(m, h, -1e9)),
        ("added", lambda h, m: h + (1 - m) * -1e9),
        ("subtracted", lambda h, m: h - 1e30 * (m == 0)),
        ("bias", lambda h, m: h + jnp.where(m, 0, -1e9)),
        ("finfo", lambda h, m: jnp.where(m, h, jnp.finfo(h.dtype).min)),
        ("branch", lambda h, m: h + lax.cond(m.any(), lambda: (1 - m) * -1e9, lambda: 0 * m)),
        ("twice", lambda h, m: h + (1 - m) * -6e4 * 2e4),
    )
    def test_a_mask_may_exceed_halfs_range(self, masked):
        f = lambda w, x, m: jax.nn.softmax(masked(x @ w, m))
        args, want = (I, array([[1, 2], [3, 4]]), array([[1, 0], [0, 0]])), [[1, 0], [0.5, 0.5]]
        self.assert_gives(f, args, want)
        self.assert_gives(lambda w, x, m: f(w, x, m) @ w, args, want)

    @parameterized.named_parameters(
        ("scan", lambda w, x: lax.scan(lambda total, row: (total + (row @ w)[0], None), 0.0, x)[0]),
        ("fori", lambda w, x: lax.fori_loop(0, len(x), lambda i, total: total + (x[i] @ w)[0], 0.0)),
        ("half_start", lambda w, x: lax.scan(lambda t, row: (t + row @ w, None), x[0] @ w, x[1:])[0][0]),
        ("half_constant", lambda w, x: (lambda h: lax.scan(lambda t, r: (t + r * h, None), 0 * h, x)[0][0])(x[0] @ w)),
        ("cumsum", lambda w, x: jnp.cumsum(x @ w)[-1]),
        ("scatter_add", lambda w, x: jax.ops.segment_sum(x @ w, jnp.zeros(len(x), int), 1)[0, 0]),
        ("gather", lambda w, x: (x[:1] @ w)[jnp.zeros(len(x), int)].sum()),
        ("broadcast", lambda w, x: (jnp.broadcast_to(x[:1] @ w, x.shape) @ ONE).sum()),
    )
    def test_a_sum_does_not_stall(self, f):
        args = ONE, np.ones((3000, 1), np.float32)
        value, grad = jax.value_and_grad(precision.autocast(f))(*args)
        self.assertEqual((value, grad), (3000, 3000))
        self.assert_gives(lambda w, x: jnp.array([f(w, x), jax.grad(f)(w, x)[0, 0]]), args, [3000, 3000], atol=0)

    def test_a_while_loops_sum_does_not_stall(self):
        def f(w, x):
            return lax.while_loop(lambda c: c[0] < 3000, lambda c: (c[0] + 1, c[1] + x @ w), (0, 0 * x))[1]

        self.assert_gives(f, (ONE, ONE), [[3000]], atol=0)

    @parameterized.named_parameters(
        ("power", lambda h: h * lax.rsqrt(jnp.mean(h**2, -1, keepdims=True) + 1e-6)),
        ("product", lambda h: h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-6)),
        ("square", lambda h: h / jnp.sqrt(jnp.square(h).mean(-1, keepdims=True))),
        ("magnitudes", lambda h: h / jnp.sqrt((abs(h) * abs(h)).mean(-1, keepdims=True))),
        ("norm", lambda h: 2**0.5 * h / jnp.linalg.norm(h, axis=-1, keepdims=True)),
        ("einsum", lambda h: h * lax.rsqrt(jnp.einsum("ij,ij->i", h, h)[:, None] / 2)),
    )
    def test_squares_do_not_overflow_in_a_norm(self, norm):
        args, want = (I, array([[300, -400]])), [[0.8485, -1.1314]]
        self.assert_gives(lambda w, x: norm(x @ w), args, want)
        self.assert_gives(lambda w, x: norm(x @ w) @ w, args, want)

    def test_small_updates_do_not_round_away(self):
        def step(w, ema, x):
            w -= 1e-4 * jax.grad(lambda w: (x @ w).sum())(w)
            return jnp.array([w, 0.9999 * ema + 1e-4 * w]).ravel()

        self.assert_gives(step, (ONE, 2 * ONE, ONE), [0.9999, 1.9999], atol=1e-6)

    @parameterized.parameters("unrolled", "scan")
    def test_weights_that_are_used_again_keep_their_updates(self, loop):
        def step(w, x):
            return w - 1e-4 * jax.grad(lambda w: (x @ w).sum())(w), None

        steps = {
            "unrolled": lambda w, x: step(step(step(w, x)[0], x)[0], x)[0],
            "scan": lambda w, x: lax.scan(step, w, jnp.stack([x] * 3))[0],
        }
        self.assert_gives(steps[loop], (ONE, ONE), [[0.9997]], atol=1e-6)

    @parameterized.named_parameters(
        ("ref", lambda new: (ref := jax.new_ref(0 * ONE), ref.__setitem__(..., new), ref[...])[-1]),
        ("ref_added_to", lambda new: (ref := jax.new_ref(0 * ONE), jax.ref.addupdate(ref, ..., new), ref[...])[-1]),
        ("complex", lambda new: lax.complex(new, 0 * ONE)),
    )
    def test_state_keeps_its_bits_on_the_way_to(self, stored):
        self.assert_gives(lambda w, x, state: stored(state + x @ w), (ONE, ONE, ONE / 4096), [[1 + 2**-12]], atol=0)

    def test_optimiser_state_keeps_float32(self):
        optimizer = optax.chain(optax.clip_by_global_norm(10), optax.adam(1e-4), optax.ema(0.5))

        def step(w, state, x):
            updates, state = optimizer.update(jax.grad(lambda w: (x @ w).sum())(w), state, w)
            return w + updates, state

        args = ONE, optimizer.init(ONE), ONE / 4096
        for got, want in zip(*(jax.tree.leaves(f(*args)) for f in (precision.autocast(step), jax.jit(step)))):
            np.testing.assert_allclose(got, want, rtol=1e-6)

    def test_the_loss_scale_falls_below_one(self):
        step = jax.jit(precision.value_and_grad(precision.autocast(lambda w, x: 1e6 * (x @ w).sum())))
        scale = precision.LossScale()
        for _ in range(25):
            _, grad, scale = step(scale, ONE, ONE)
            if scale.finite:
                break
            self.assertEqual(scale.select(ONE - grad, ONE), ONE)
        self.assertEqual((scale.finite, scale.value), (True, 1 / 16))
        np.testing.assert_allclose(grad, 1e6, rtol=1e-3)

    def test_positions_that_collapse_in_a_product_are_found_and_mended(self):
        line = sys._getframe().f_lineno + 3

        def f(w, x):
            h = x @ w
            return jnp.cos(h)

        args, want = (ONE, array([[1024], [1025], [1026], [1027]])), [[0.9874], [0.6669], [-0.2667], [-0.9551]]
        report = precision.verify(f, *args, dtype=jnp.bfloat16)
        self.assertFalse(report.ok)
        self.assertEqual((report.faults[0].kind, report.faults[0].source), ("rounding", f"{__file__}:{line}"))
        with self.assertWarnsRegex(UserWarning, "only float32 can pass"):
            policy = precision.search(f, *args, dtype=jnp.bfloat16, progress=False)
        for mended in precision.autocast(f, policy), precision.autocast(precision.full_precision(f), dtype="bfloat16"):
            np.testing.assert_allclose(mended(*args), want, atol=1e-4)


if __name__ == "__main__":
    absltest.main()
