"""`verify` on real networks: it passes them as they are, and fails them when one layer is 10% off."""

import functools
import inspect

import jax
import jax.numpy as jnp
import optax
import pytest
from absl.testing import absltest, parameterized
from jax.extend import core
from jax.interpreters import ad, mlir

import precision
from benchmarks import models
from tests.precision import resnets

pytestmark = pytest.mark.pretrained

SIZE = 128
SOUND = [(depth, train, dtype) for depth in (18, 50) for train in (False, True) for dtype in ("float16", "bfloat16")]
SAMPLE = [(18, True, "float16"), (50, False, "bfloat16")]


def off_forward(x):
    """In float16, steps of 2 near 3000 put each channel off by a tenth of its standard deviation."""
    unit = precision.full_precision(lambda x: jax.lax.stop_gradient(x.std((0, 1, 2))) * 0.1 / 0.58)(x)
    eye = jnp.eye(x.shape[-1])
    shifted = (x / unit) @ eye + 3000  # fault
    return precision.full_precision(lambda shifted: (shifted - 3000) * unit)(shifted)


def _primitive(name, in_half):
    """The identity, but for a factor in half."""
    primitive = core.Primitive(name)
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: x if x.dtype == jnp.float32 else in_half * x, False))
    return primitive


layer_p, gradient_p = _primitive("layer", 1), _primitive("layer_gradient", 1.1)
ad.deflinear2(layer_p, lambda dy, _: [gradient_p.bind(dy)])


def off_backward(x):
    return layer_p.bind(x)  # fault


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if '# fault' in line)}"


def check(depth, train, layer=None, plant=None, **keywords):
    f = functools.partial(resnets.loss, train=train, plant=lambda name, x: plant(x) if name == layer else x)
    return precision.verify(f, *resnets.weights(depth), resnets.photographs(SIZE), **keywords)


class SoundTest(parameterized.TestCase):
    def assert_passes(self, depth, train, dtype):
        report = check(depth, train, dtype=dtype)
        report.raise_if_failed()
        self.assertRegex(" ".join(str(report).split()), "^OK.*but for near ties.*With those held")

    @parameterized.parameters(SAMPLE)
    def test_a_resnet_passes(self, *case):
        self.assert_passes(*case)

    @parameterized.parameters(*(case for case in SOUND if case not in SAMPLE))
    @pytest.mark.long
    def test_every_other_resnet_passes(self, *case):
        self.assert_passes(*case)

    @pytest.mark.long
    def test_a_fresh_mobilenet_passes(self):
        model = models.MobileNetV2()
        stats = models.initial_variables(model)

        def loss(params, images):
            logits, _ = model.apply({"params": params, **stats}, images, mutable=list(stats))
            return optax.softmax_cross_entropy_with_integer_labels(logits, resnets.LABELS).mean()

        precision.verify(loss, stats.pop("params"), resnets.photographs(SIZE)).raise_if_failed()


class FaultsTest(parameterized.TestCase):
    def assert_a_layer_fails(self, depth, train, layer):
        report = check(depth, train, layer, off_forward)
        found = [(fault.kind, fault.phase, fault.source) for fault in report.faults]
        self.assertEqual(found, [("rounding", "forward", marked_line(off_forward))], report)

    def assert_its_gradient_fails(self, depth, train, layer):
        policy = precision.Policy(infer=precision.Policy().infer | {layer_p})
        report = check(depth, train, layer, off_backward, policy=policy)
        found = [(fault.phase, fault.source) for fault in report.faults]
        self.assertEqual(found, [("backward", marked_line(off_backward))], report)
        self.assertLess(max(leaf.held_error for leaf in report.leaves), 0.15)

    @pytest.mark.long
    def test_a_layer_that_is_off(self):
        self.assert_a_layer_fails(18, False, "layer3.1.conv1")

    def test_a_gradient_that_is_off(self):
        self.assert_its_gradient_fails(18, False, "layer2.0.conv2")

    @pytest.mark.long
    def test_a_gradient_that_is_off_in_training_mode(self):
        self.assert_its_gradient_fails(18, True, "layer2.0.conv2")

    @pytest.mark.long
    def test_both_in_the_noisiest_network(self):
        self.assert_a_layer_fails(50, True, "layer4.2.conv3")
        self.assert_its_gradient_fails(50, True, "layer1.1.conv2")


if __name__ == "__main__":
    absltest.main()
