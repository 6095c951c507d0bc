"""timm's pretrained ResNets in plain JAX, and scikit-learn's two photographs."""

import functools

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from jax import lax
from PIL import Image, ImageOps
from sklearn import datasets

LABELS = np.array([698, 985])  # Palace and daisy.


@functools.cache
def weights(depth):
    """The parameters, and the running statistics."""
    stored = safetensors.numpy.load_file(
        huggingface_hub.hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors")
    )
    part = lambda *ends: {name: array for name, array in stored.items() if name.endswith(ends)}
    return part("weight", "bias"), part("running_mean", "running_var")


def photographs(size):
    photos = [ImageOps.fit(Image.fromarray(image), (size, size)) for image in datasets.load_sample_images().images]
    return ((np.stack(photos) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)


def loss(params, stats, images, train, plant=lambda name, x: x):
    """The cross-entropy. `plant` may change the result of any convolution."""

    def conv_norm(x, conv, norm, stride=1):
        w = params[f"{conv}.weight"]
        padding = [(w.shape[-1] // 2,) * 2] * 2
        x = lax.conv_general_dilated(x, w, (stride, stride), padding, dimension_numbers=("NHWC", "OIHW", "NHWC"))
        x = plant(conv, x)
        mean = x.mean((0, 1, 2)) if train else stats[f"{norm}.running_mean"]
        variance = x.var((0, 1, 2)) if train else stats[f"{norm}.running_var"]
        return (x - mean) * lax.rsqrt(variance + 1e-5) * params[f"{norm}.weight"] + params[f"{norm}.bias"]

    x = jax.nn.relu(conv_norm(images, "conv1", "bn1", stride=2))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0)))
    depth = 3 if "layer1.0.conv3.weight" in params else 2
    for block in sorted({name.partition(".conv")[0] for name in params if ".conv" in name}):
        h, stride = x, 2 if block.endswith(".0") and block != "layer1.0" else 1
        for i in range(1, depth + 1):
            h = conv_norm(h, f"{block}.conv{i}", f"{block}.bn{i}", stride if i == depth - 1 else 1)
            h = jax.nn.relu(h) if i < depth else h
        if f"{block}.downsample.0.weight" in params:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = jax.nn.relu(h + x)
    logits = x.mean((1, 2)) @ params["fc.weight"].T + params["fc.bias"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()
