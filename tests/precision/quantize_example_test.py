"""examples/quantize_resnet.py, on a folder with a tiny ResNet in timm's format."""

import json
import pathlib
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import safetensors.numpy
from absl.testing import absltest

from tests.precision.quantize_models import normal
from tests.project.files import ROOT

CONFIG = {"pretrained_cfg": {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.25] * 3}}


def weights():
    """A stem and two bottleneck blocks, the second of which halves the image."""
    filters = {("conv1", "bn1"): (16, 3, 7, 7), ("layer2.0.downsample.0", "layer2.0.downsample.1"): (32, 16, 1, 1)}
    for i, shape in enumerate([(16, 16, 1, 1), (16, 16, 3, 3), (16, 16, 1, 1)], 1):
        filters[f"layer1.0.conv{i}", f"layer1.0.bn{i}"] = shape
        filters[f"layer2.0.conv{i}", f"layer2.0.bn{i}"] = (32, 16, 1, 1) if i == 3 else shape
    found = {"fc.weight": normal(0, 20, 32), "fc.bias": normal(1, 20)}
    for seed, ((conv, norm), shape) in enumerate(filters.items()):
        found[f"{conv}.weight"] = normal(seed, *shape) / np.float32(np.prod(shape[1:]) ** 0.5)
        for i, name in enumerate(["weight", "bias", "running_mean", "running_var"]):
            found[f"{norm}.{name}"] = np.exp(normal([seed, i], shape[0]) / 4)
    return found


class ExampleTest(absltest.TestCase):
    @pytest.mark.long
    def test_it_quantizes_and_agrees(self):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        (folder / "config.json").write_text(json.dumps(CONFIG))
        safetensors.numpy.save_file(weights(), folder / "model.safetensors")
        flags = [f"--model={folder}", "--calibration_batches=2", "--test_batches=2"]
        command = [sys.executable, ROOT / "examples/quantize_resnet.py", *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertRegex(done.stdout, r"(?s)^8 of 9 layers are in int8.* for 1[56] of 16 other crops.*No labelled set")


if __name__ == "__main__":
    absltest.main()
