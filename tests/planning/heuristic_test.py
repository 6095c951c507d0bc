"""What the heuristic picks on hardware that need not be present."""

import numpy as np
from absl.testing import absltest, parameterized

from jconv import algorithms
from jconv.algorithms import Device, Problem
from jconv.layout import Layout
from jconv.planning import heuristic
from jconv.spec import PASSES, ConvSpec

CPU, T4, H100 = Device("cpu"), Device("cuda", "T4", (7, 5)), Device("cuda", "H100", (9, 0))


def layer(taps, stride=1, dilation=1, batch=32, inputs=64, groups=64, dtype="float16"):
    rank, padding = len(taps), tuple((k // 2 * dilation,) * 2 for k in taps)
    shapes = batch, (64,) * rank, taps, inputs, 64, groups
    steps = (stride,) * rank, padding, (dilation,) * rank
    return ConvSpec(*shapes, *steps, False, Layout.channels_last(rank), np.dtype(dtype))


def pick(device, spec, pass_name, approximate=False):
    problem = Problem.of(pass_name, spec, spec.compute_dtype, device)
    allowed = (name for name in heuristic.ranking(problem) if approximate or name != "fft")
    return next(name for name in allowed if algorithms.load(name).why_not(problem) is None)


class HeuristicTest(parameterized.TestCase):
    @parameterized.parameters(
        (H100, layer((3, 3)), "pallas_rows"),
        (H100, layer((31, 31)), "pallas_banded"),
        (H100, layer((51, 5)), "pallas_banded"),
        (H100, layer((31, 31), dtype="float32"), "banded"),
        (H100, layer((3, 3), groups=1), "pallas_windows"),
        (H100, layer((3, 3), groups=1, dtype="float32"), "xla"),
        (H100, layer((13, 13), inputs=1, groups=1), "xla"),
        (T4, layer((31, 31)), "banded"),
        (T4, layer((4,)), "shifts"),
        (T4, layer((31,)), "banded"),
        (T4, layer((7, 7), dilation=3), "banded"),
        (T4, layer((3, 3), dilation=6), "shifts"),
        (Device("cuda"), layer((31, 31)), "banded"),
        (Device("tpu"), layer((3, 3)), "xla"),
        (CPU, layer((7, 7)), "shifts"),
        (CPU, layer((31, 31)), "banded"),
        (CPU, layer((31, 31), stride=4), "shifts"),
        (CPU, layer((31, 31), dtype="int8"), "shifts"),
        (CPU, layer((3, 3), stride=2, groups=1), "xla"),
        (CPU, layer((3, 3), groups=1, dtype="int8"), "matmul"),
    )
    def test_every_pass(self, device, spec, algorithm):
        self.assertEqual([pick(device, spec, name) for name in PASSES], [algorithm] * 3)

    @parameterized.parameters(
        (layer((7, 7)), ["xla", "xla", "xla"]),
        (layer((7, 7), dtype="float32"), ["xla", "xla", "shifts"]),
        (layer((21, 1)), ["shifts", "shifts", "xla"]),
    )
    def test_an_older_card_keeps_what_cudnn_does_well(self, spec, expected):
        self.assertEqual([pick(T4, spec, name) for name in PASSES], expected)

    def test_half_operands_give_a_float32_filter_gradient_of_7x7_on_the_tensor_cores(self):
        problem = Problem.of("filter_grad", layer((7, 7)), layer((7, 7)).sum_dtype, T4)
        self.assertEqual(
            [name for name in heuristic.ranking(problem) if "pallas" not in name][:2], ["banded", "shifts"]
        )

    @parameterized.parameters(
        (CPU, layer((31, 31)), "fft"),
        (CPU, layer((13, 13)), "banded"),
        (T4, layer((31, 31), dtype="float32"), "fft"),
        (T4, layer((31, 31)), "banded"),
        (T4, layer((4097,)), "fft"),
    )
    def test_a_transform_that_is_allowed_is_picked_only_where_it_is_faster(self, device, spec, algorithm):
        self.assertEqual(pick(device, spec, "forward", approximate=True), algorithm)

    def test_windows_that_do_not_overlap_get_no_bands(self):
        self.assertEqual([pick(H100, layer((16, 16), stride=16), name) for name in PASSES], ["shifts", "shifts", "xla"])

    def test_a_filter_as_large_as_its_image_needs_bands_only_for_the_input_gradient(self):
        spec = layer((64, 64)).replace(padding=((0, 0), (0, 0)))
        self.assertEqual([pick(CPU, spec, name) for name in PASSES], ["shifts", "banded", "shifts"])

    @parameterized.parameters(layer((1024,), 256, groups=1), layer((3, 3, 3), 2, groups=1), layer((3, 3), 2, groups=4))
    def test_a_cpu_multiplies_no_stuffed_zeros(self, spec):
        self.assertEqual([pick(CPU, spec, name) for name in PASSES], ["xla", "matmul", "xla"])


if __name__ == "__main__":
    absltest.main()
