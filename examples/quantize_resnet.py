"""Quantizes a pretrained ResNet-50 to int8, and counts how often its top class is float32's.

    python examples/quantize_resnet.py [photo.jpg ...]

It calibrates on some random crops of the photographs, and compares on others. No labelled set was at hand, so this
measures agreement with float32, and not accuracy.

The weights are timm/resnet50.a1_in1k (Wightman, Touvron and Jégou, "ResNet strikes back", 2021), 102 MB from the
Hugging Face Hub. The default photographs are scikit-learn's two samples, by the Flickr users danielbuechele and
vultilion, under CC BY 2.0.
"""

import functools
import json
import pathlib

import huggingface_hub
import jax
import numpy as np
import safetensors.numpy
from absl import app, flags, logging
from jax import lax
from PIL import Image, ImageOps
from sklearn import datasets

import precision

MODEL = flags.DEFINE_string("model", "timm/resnet50.a1_in1k", "One of timm's ResNets on the Hub, or its folder.")
CALIBRATION = flags.DEFINE_integer("calibration_batches", 4, "Of 8 crops each.", lower_bound=1)
TEST = flags.DEFINE_integer("test_batches", 25, "Likewise.", lower_bound=1)
MAX_ERROR = flags.DEFINE_float("max_error", None, "Keeps layers in half until the logits' error is within this.")

BATCH = 8


def resnet(weights, images):
    """Logits (batch, 1000) of images (batch, height, width, 3). Plain JAX, on timm's weights as they are stored."""

    def conv_norm(x, conv, norm, stride=1):
        w = weights[f"{conv}.weight"]
        padding = [(w.shape[-1] // 2,) * 2] * 2
        x = lax.conv_general_dilated(x, w, (stride, stride), padding, dimension_numbers=("NHWC", "OIHW", "NHWC"))
        x = (x - weights[f"{norm}.running_mean"]) * lax.rsqrt(weights[f"{norm}.running_var"] + 1e-5)
        return x * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]

    x = jax.nn.relu(conv_norm(images, "conv1", "bn1", stride=2))
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0)))
    depth = 3 if "layer1.0.conv3.weight" in weights else 2
    blocks = {name.partition(".conv")[0] for name in weights if ".conv" in name}
    for block in sorted(blocks, key=lambda name: (name[:6], int(name[7:]))):
        h, stride = x, 2 if block.endswith(".0") and block != "layer1.0" else 1
        for i in range(1, depth + 1):
            h = conv_norm(h, f"{block}.conv{i}", f"{block}.bn{i}", stride if i == depth - 1 else 1)
            h = jax.nn.relu(h) if i < depth else h
        if f"{block}.downsample.0.weight" in weights:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = jax.nn.relu(h + x)
    return x.mean((1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]


def fetch(source, name):
    folder = pathlib.Path(source)
    return folder / name if folder.is_dir() else pathlib.Path(huggingface_hub.hf_hub_download(source, name))


def read(path):
    try:
        return ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    except OSError as error:
        raise app.UsageError(f"cannot read the photograph {path}: {error}") from error


def crops(photos, config, batches, seed):
    """Batches of random squares, from half to all of a photograph's shorter side, normalised as in training."""
    rng = np.random.default_rng(seed)

    def crop(photo):
        side = int(min(photo.size) * rng.uniform(0.5, 1))
        left, top = (rng.integers(extent - side + 1) for extent in photo.size)
        square = photo.resize(config["input_size"][1:], Image.Resampling.BICUBIC, (left, top, left + side, top + side))
        return ((np.asarray(square) / 255 - config["mean"]) / config["std"]).astype(np.float32)

    for start in range(0, batches * BATCH, BATCH):
        yield np.stack([crop(photos[i % len(photos)]) for i in range(start, start + BATCH)])


def main(argv):
    logging.set_verbosity(logging.WARNING)
    photos = [read(path) for path in argv[1:] or datasets.load_sample_images().filenames]
    config = json.loads(fetch(MODEL.value, "config.json").read_bytes())["pretrained_cfg"]
    weights = safetensors.numpy.load_file(fetch(MODEL.value, "model.safetensors"))

    calibration = crops(photos, config, CALIBRATION.value, seed=0)
    int8 = precision.quantize_model(functools.partial(resnet, weights), calibration, max_error=MAX_ERROR.value)
    print(int8.report)

    exact, rounded = [], []
    for batch in crops(photos, config, TEST.value, seed=1):
        with jax.default_matmul_precision("highest"):
            exact.append(jax.jit(resnet)(weights, batch))
        rounded.append(int8(batch))
    exact, rounded = np.concatenate(exact), np.concatenate(rounded)

    same = exact.argmax(1) == rounded.argmax(1)
    second, first = np.sort(exact)[:, -2:].T
    is_clear = first - second > np.log(2)
    print(f"\nThe top class is float32's for {same.sum()} of {len(same)} other crops: {same.mean():.1%}.")
    print(f"Where float32 finds it twice as likely as the next, for {same[is_clear].sum()} of {is_clear.sum()}.")
    print("No labelled set was at hand, so this is agreement, and not accuracy.")


if __name__ == "__main__":
    app.run(main)
