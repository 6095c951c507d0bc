"""Random programs mean the same under each rewriter, and faults that are planted in the rewriters show."""

from unittest import mock

import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax.interpreters import ad

from jconv import primitives
from jconv.ir import spellings
from jconv.transforms.freeze import scales
from jconv.transforms.fusion import affine, epilogue, moments, prologue, steps
from tests import cases
from tests.transforms.programs import RewriteTestCase
from tests.transforms.random_programs import BLOCKS, VALUES, Program
from tests.transforms.rewriters import REWRITERS, faults

_SEEDS = range(len(BLOCKS) * len(VALUES))  # So `freeze` meets each block with each kind of values.
_SAMPLE = [(seed, name) for i, name in enumerate(REWRITERS) for seed in cases.sample(_SEEDS, 2, seed=i)]


def _mean_moved_past_the_scale(*args, fold=affine.fold):
    centre, scale, bias = folded = fold(*args)
    if centre is None or scale is None:
        return folded
    return affine.Affine(jnp.zeros_like(centre), scale, bias - centre * scale)


def _any_division_is_a_mean(graph, op, value):
    return spellings.scalar(op.inputs[1], graph.producers) if op.name == "div" else None


def _any_axis_is_the_channels(graph, value, axis):
    return value if value.aval.size == max(value.aval.shape, default=1) else None


def _without_the_filters_tangent(primals, tangents, *, work, options, jvp=ad.primitive_jvps[primitives.fused_p]):
    tangents = [jnp.zeros_like(p) if name == "w" else t for name, p, t in zip(work.operands, primals, tangents)]
    return jvp(primals, tangents, work=work, options=options)


# Each is a patch, the rewriter that it spoils, and a program and values that catch it.
PLANTED = {
    "a mean folded as x * s - mean * s": (
        mock.patch.object(affine, "fold", _mean_moved_past_the_scale),
        "accelerate",
        Program(0, "standardised input"),
        "means far above the spread",
    ),
    "a division that broadcasts taken for a mean": (
        mock.patch.object(moments, "_count_divided_by", _any_division_is_a_mean),
        "freeze",
        Program(0, "sums in stages"),
        "ordinary",
    ),
    "a wrong channel axis": (
        mock.patch.object(steps, "_per_channel", _any_axis_is_the_channels),
        "freeze of autocast",
        Program(0, "terms along another axis"),
        "ordinary",
    ),
    "a dropped tangent": (
        mock.patch.dict(ad.primitive_jvps, {primitives.fused_p: _without_the_filters_tangent}),
        "accelerate",
        Program(0, "standardised input"),
        "ordinary",
    ),
    "a bias ahead of a term that cancels": (
        mock.patch.object(epilogue, "_why_not_after", lambda *_: None),
        "accelerate",
        Program(0, "an epilogue that cancels"),
        "means far above the spread",
    ),
    "the steps around a join out of order": (
        mock.patch.object(prologue, "_why_not_ahead_of", lambda *_: None),
        "accelerate",
        Program(6, "a residual join"),
        "ordinary",
    ),
    "a mean that cancels folded into the weights": (
        mock.patch.object(scales, "_MOST_CANCELLED", jnp.inf),
        "freeze",
        Program(0, "standardised output"),
        "means far above the spread",
    ),
}


class RandomProgramTest(RewriteTestCase):
    @parameterized.parameters(_SAMPLE)
    def test_a_rewriter_keeps_the_meaning(self, seed, rewriter):
        self.assertEqual(list(faults(Program(seed), rewriter)), [])

    def test_a_pooling_in_float32_keeps_the_ties_of_the_norm_before_it(self):
        self.assertEqual(list(faults(Program(86, "max pooling"), "autocast", "constant channels")), [])

    @parameterized.parameters(*PLANTED)
    def test_a_planted_fault_is_caught(self, name):
        patch, rewriter, program, values = PLANTED[name]
        with patch:
            self.assertIsNotNone(next(faults(program, rewriter, values), None))
        self.assertEqual(list(faults(program, rewriter, values)), [])


if __name__ == "__main__":
    absltest.main()
