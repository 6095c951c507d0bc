import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
from jconv import testing
from tests import cases
from tests.ops import checks
from tests.ops.checks import arrays, row

IDS = np.array([[0, 0, 0, 1, 2, 2, 2, 2, 2], [5, 5, 5, 5, 5, 5, 5, 5, 3]])


def output(**arguments):
    return jconv.causal_conv1d(**arguments)[0]


def output_channels_first(w, **arguments):
    return checks.channels_first(lambda **arguments: output(w=w.T, **arguments), 1)(**arguments)


class CausalTest(checks.VariantTestCase):
    @parameterized.parameters(
        cases.sample(cases.grid(state=(False, True), segment_ids=(None, IDS), first=(False, True)), 4)
    )
    def test_matches_the_reference(self, state, segment_ids, first):
        operands = arrays(x=(2, 9, 8), w=(3, 8), bias=(8,), **(dict(state=(2, 4, 8)) if state else {}))
        keywords = dict(segment_ids=segment_ids, activation="silu", dilation=2)
        self.check_variant(output_channels_first if first else output, testing.causal_conv1d, operands, **keywords)

    @parameterized.product(k=(1, 4), segmented=(False, True))
    def test_any_chunks_give_the_same_output_and_gradients(self, k, segmented):
        def in_chunks(x, w, state, segment_ids):
            ys = []
            for part in (slice(0, 1), slice(1, 1), slice(1, 5), slice(5, 7), slice(7, 9)):
                ids = None if segment_ids is None else segment_ids[:, part]
                y, state = jconv.causal_conv1d(x[:, part], w, state=state, segment_ids=ids)
                ys.append(y)
            return jnp.concatenate(ys, 1)

        operands = arrays(x=(2, 9, 2), w=(k, 2), state=(2, k - 1, 2))
        self.check_variant(in_chunks, testing.causal_conv1d, operands, segment_ids=IDS if segmented else None)

    def test_a_sequence_may_start_at_the_edge_of_a_chunk(self):
        def in_chunks(x, w, segment_ids):
            first, state = jconv.causal_conv1d(x[:, :3], w, segment_ids=segment_ids[:, :3])
            state = jnp.where((segment_ids[:, 2] == segment_ids[:, 3])[:, None, None], state, 0)
            return jnp.concatenate([first, output(x=x[:, 3:], w=w, state=state, segment_ids=segment_ids[:, 3:])], 1)

        self.check_variant(in_chunks, testing.causal_conv1d, arrays(x=(2, 9, 2), w=(4, 2)), segment_ids=IDS)

    def test_the_state_is_the_latest_raw_inputs(self):
        x, w = row(1, 2, dtype="float16"), -np.ones((4, 1), "float32")
        _, state = jconv.causal_conv1d(x, w, state=row(7, 8, 9), activation="relu")
        np.testing.assert_array_equal(state, row(9, 1, 2, dtype="float16"), strict=True)
        self.assert_values(jconv.causal_conv1d(x[0], w)[1], [0, 1, 2])

    def test_the_state_is_a_scan_carry(self):
        def streamed(x, w):
            step = lambda state, x: jconv.causal_conv1d(x[:, None], w, state=state)[::-1]
            return jax.lax.scan(step, jnp.zeros((2, 3, 4)), x.swapaxes(0, 1))[1][:, :, 0].swapaxes(0, 1)

        self.check_variant(streamed, testing.causal_conv1d, arrays(x=(2, 6, 4), w=(4, 4)))

    @parameterized.parameters(None, "xla")
    def test_a_nan_stays_in_its_segment(self, algorithm):
        layer = lambda x: output(
            x=x, w=np.array([[1.0], [10.0]]), segment_ids=[[0, 0, 1, 1]], flip=True, algorithm=algorithm
        )
        self.assert_values(jax.jit(layer)(row(1, np.nan, 3, 4)), [1, np.nan, 3, 34])

    def test_segments_keep_a_float32_filter_gradient(self):
        keywords = dict(segment_ids=np.zeros((1, 70000), int), compute_dtype="float16")
        loss = lambda w, x: output(x=x, w=w, **keywords).sum(dtype="float32")
        self.assert_values(jax.jit(jax.grad(loss))(jnp.ones((2, 1)), jnp.ones((1, 70000, 1))), [69999, 70000])

    @parameterized.parameters(
        (dict(w=np.ones((4, 3))), r"w must be \(taps, 4\), but is \(4, 3\); transpose it"),
        (dict(x=np.ones((2, 4, 6)), w=np.ones((4, 3))), "pass layout='NCW'"),
        (dict(state=np.ones((2, 3, 4))), r"state has shape \(2, 3, 4\), but must be \(2, 2, 4\)"),
        (dict(segment_ids=np.ones(6, int)), r"must be \(2, 6\)"),
        (dict(segment_ids=np.ones((2, 6))), "segment_ids must be integers"),
        (dict(x=np.ones((2, 6, 4), "int8"), state=np.ones((2, 2, 4))), "x's int8 cannot hold"),
        (dict(stride=2), "causal_conv1d has no keyword 'stride'"),
    )
    def test_errors(self, changes, message):
        with self.assertRaisesRegex((ValueError, TypeError), message):
            jax.eval_shape(lambda: jconv.causal_conv1d(**dict(x=np.ones((2, 6, 4)), w=np.ones((3, 4))) | changes))


if __name__ == "__main__":
    absltest.main()
