"""Random layers beside PyTorch's and torchvision's, which run in float64 on the CPU."""

import functools
import importlib.util

import numpy as np
from absl.testing import absltest, parameterized

import jconv
from tests import cases
from tests.ops import checks
from tests.ops.checks import CHANNELS_FIRST, arrays


def seeds(count):
    return parameterized.parameters(cases.sample(range(count), 2))


def drawing(seed):
    """Draws an int, or a tuple of them, from an inclusive range."""
    rng = np.random.default_rng(seed)
    return lambda low, high, count=(): (np.ndarray.tolist if count else int)(rng.integers(low, np.add(high, 1), count))


@absltest.skipUnless(importlib.util.find_spec("torch"), "needs PyTorch")
class TorchTest(cases.ConvTestCase):
    def check_beside(self, ours, theirs, operands):
        import torch

        tensors = {name: torch.tensor(a, dtype=torch.float64, requires_grad=True) for name, a in operands.items()}
        want = theirs(**tensors)
        dy = cases.random(tuple(want.shape), seed=99)
        want.backward(torch.tensor(dy, dtype=torch.float64))
        y, grads = checks.value_and_grads(ours, operands, dy)
        self.assert_close(y, want.detach().numpy(), "y")
        for name, tensor in tensors.items():
            self.assert_close(grads[name], tensor.grad.numpy(), f"the gradient by {name}")

    @seeds(12)
    def test_conv_transpose(self, seed):
        import torch

        draw, rank = drawing(seed), 1 + seed % 3
        groups, per_group, out = draw(1, 3, 3)
        stride, dilation = draw(1, 3, rank), draw(1, 3, rank)
        extra = draw(0, np.maximum(stride, dilation) - 1, rank)
        keywords = dict(stride=stride, dilation=dilation, padding=draw(0, 1, rank), output_padding=extra, groups=groups)
        shapes = dict(x=(2, groups * per_group, *draw(3, 6, rank)), w=(groups * per_group, out, *draw(1, 4, rank)))
        theirs = getattr(torch, f"conv_transpose{rank}d")
        self.check_beside(
            functools.partial(jconv.conv_transpose, **keywords, layout=CHANNELS_FIRST[rank]),
            lambda x, w, bias: theirs(x, w, bias, **keywords),
            arrays(seed, **shapes, bias=(groups * out,)),
        )

    @seeds(12)
    @absltest.skipUnless(importlib.util.find_spec("torchvision"), "needs torchvision")
    def test_deform_conv(self, seed):
        from torchvision.ops import deform_conv2d

        draw = drawing(seed)
        (groups, offset_groups, out), size, taps = draw(1, 3, 3), draw(5, 9, 2), draw(1, 3, 2)
        keywords = dict(stride=draw(1, 2, 2), padding=draw(0, 2, 2), dilation=draw(1, 2, 2))
        out_size = [(n + 2 * p - (k - 1) * d - 1) // s + 1 for n, k, s, p, d in zip(size, taps, *keywords.values())]
        per_group, count = offset_groups * draw(1, 2), offset_groups * taps[0] * taps[1]
        shapes = dict(x=(2, groups * per_group, *size), w=(groups * out, per_group, *taps), bias=(groups * out,))
        shapes |= dict(offset=(2, 2 * count, *out_size)) | (dict(mask=(2, count, *out_size)) if seed % 4 else {})
        operands = arrays(seed, **shapes)
        operands["offset"] *= seed % 3  # Zeros, where training starts, lie on the kinks.
        self.check_beside(
            functools.partial(jconv.deform_conv, **keywords, groups=groups, layout="NCHW"),
            lambda x, w, offset, bias, mask=None: deform_conv2d(x, offset, w, bias, mask=mask, **keywords),
            operands,
        )

    @parameterized.parameters(
        (False, dict(padding="same", dilation=(1, 3))),
        (False, dict(padding=(2, 1), padding_mode="reflect", stride=2)),
        (False, dict(padding=2, padding_mode="circular")),
        (True, dict(stride=2, padding=1, output_padding=1)),
    )
    def test_a_converted_filter_gives_the_layers_output(self, transposed, keywords):
        import torch

        torch.manual_seed(0)
        layer = (torch.nn.ConvTranspose2d if transposed else torch.nn.Conv2d)(4, 6, (3, 2), groups=2, **keywords)
        w, bias = (parameter.detach().numpy() for parameter in layer.parameters())
        x, w = cases.random((2, 7, 8, 4)), jconv.convert_filter(w, "torch", "jconv", transposed, groups=2)
        y = (jconv.conv_transpose if transposed else jconv.conv)(x, w, bias, groups=2, precision="highest", **keywords)
        self.assert_close(y, layer(torch.tensor(x).movedim(-1, 1)).movedim(1, -1).detach().numpy())


if __name__ == "__main__":
    absltest.main()
