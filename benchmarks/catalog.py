"""The depthwise layers that are timed."""

import dataclasses
import math
from typing import Any

from jconv.errors import by


@dataclasses.dataclass(frozen=True)
class Layer:
    """`x` is (batch, *size, channels), whatever the layout. Padding is symmetric unless the layer is causal."""

    group: str
    x: tuple[int, ...]
    taps: tuple[int, ...]
    stride: int = 1
    dilation: int = 1
    multiplier: int = 1
    causal: bool = False
    dtype: str = "float16"
    channels_first: bool = False

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        spans = [(k - 1) * self.dilation for k in self.taps]
        return tuple((span, 0) if self.causal else (span // 2, span // 2) for span in spans)

    @property
    def layout(self) -> tuple[str, str, str]:
        spatial = "DHW"[3 - len(self.taps) :]
        x, w = (f"NC{spatial}", f"OI{spatial}") if self.channels_first else (f"N{spatial}C", f"{spatial}IO")
        return x, w, x

    @property
    def keywords(self) -> dict[str, Any]:
        """For `jconv.conv`."""
        names = ("stride", "padding", "dilation", "layout")
        return {"groups": self.x[-1], **{name: getattr(self, name) for name in names}}

    def shapes(self, channels_first: bool) -> tuple[tuple[int, ...], ...]:
        """Of x, w and y."""
        batch, *size, channels = self.x
        out = channels * self.multiplier
        axes = zip(size, self.padding, self.taps)
        out_size = [(n + sum(pad) - (k - 1) * self.dilation - 1) // self.stride + 1 for n, pad, k in axes]
        if channels_first:
            return (batch, channels, *size), (out, 1, *self.taps), (batch, out, *out_size)
        return self.x, (*self.taps, 1, out), (batch, *out_size, out)

    @property
    def bytes_per_pass(self) -> int:
        return sum(map(math.prod, self.shapes(False))) * (4 if self.dtype == "float32" else 2)

    @property
    def multiply_adds_per_pass(self) -> int:
        return math.prod(self.shapes(False)[2]) * math.prod(self.taps)

    def __str__(self) -> str:
        batch, *size, channels = self.x
        parts = [f"{by(self.taps)} on ({batch}, {by(size)}, {channels})"]
        parts += [f"{name} {n}" for name in ("stride", "dilation", "multiplier") if (n := getattr(self, name)) > 1]
        flags = {"causal": self.causal, self.dtype: self.dtype != "float16", "NCHW": self.channels_first}
        return ", ".join(parts + [name for name, given in flags.items() if given])


def _square(group: str, taps: int, size: int, channels: int, batch: int = 128, **rest: object) -> Layer:
    return Layer(group, (batch, size, size, channels), (taps, taps), **rest)  # type: ignore[arg-type]


MAIN = [
    *(_square("3x3", 3, n, c) for n, c in [(112, 32), (56, 144), (28, 192), (14, 384), (14, 576), (7, 960)]),
    *(_square("stride 2", k, n, c, stride=2) for k, n, c in [(3, 112, 96), (3, 56, 144), (5, 56, 144)]),
    *(_square("5x5", 5, n, c) for n, c in [(28, 240), (14, 672)]),
    *(_square("7x7", 7, n, c) for n, c in [(56, 96), (28, 192), (14, 384), (7, 768)]),
    _square("13x13", 13, 14, 512, 64),
    _square("31x31", 31, 56, 128, 64),
]

# Where XLA has no good path.
AWKWARD = [
    Layer("causal 4", (8, 4096, 2048), (4,), causal=True),
    Layer("causal 31", (32, 1024, 512), (31,), causal=True),
    _square("dilated", 3, 64, 512, 16, dilation=6),
    _square("multiplier", 5, 18, 728, 64, multiplier=2),
    Layer("3-D", (8, 16, 56, 56, 64), (3, 3, 3)),
    _square("float32", 7, 28, 192, dtype="float32"),
    _square("bfloat16", 7, 28, 192, dtype="bfloat16"),
]

# Layers of other published networks, at batch sizes from 1 to 256. They check the heuristic.
OTHERS = [
    _square("MobileNetV1", 3, 112, 64, 256, stride=2),
    _square("MobileNetV1", 3, 56, 128, 1),
    _square("MobileNetV1", 3, 14, 512, 16, dtype="float32"),
    _square("MobileNetV1", 3, 7, 1024, 256),
    _square("MobileNetV2", 3, 112, 32, 1),
    _square("MobileNetV2", 3, 14, 576, 8, stride=2),
    _square("MobileNetV2", 3, 28, 192, 64, channels_first=True),
    _square("MobileNetV3", 3, 112, 16, 64),
    _square("MobileNetV3", 5, 56, 72, 32, stride=2),
    _square("MobileNetV3", 5, 28, 120, 4),
    _square("MobileNetV3", 3, 14, 184, 256),
    _square("MobileNetV3", 5, 7, 960, 2),
    _square("EfficientNet-B4", 3, 190, 48, 16),
    _square("EfficientNet-B4", 5, 95, 192, 8, stride=2, dtype="bfloat16"),
    _square("EfficientNet-B4", 5, 48, 336, 32),
    _square("EfficientNet-B4", 3, 12, 2688, 32, dtype="float32"),
    _square("ShuffleNetV2", 3, 28, 58, 128),
    _square("ShuffleNetV2", 3, 7, 232, 64),
    _square("Xception", 3, 147, 128, 8),
    _square("Xception", 3, 19, 728, 32),
    _square("Xception", 3, 37, 256, 32, dtype="float32", channels_first=True),
    _square("DeepLabV3+", 3, 33, 2048, 4, dilation=12),
    _square("DeepLabV3+", 3, 65, 728, 2, dilation=2),
    _square("NASNet", 7, 42, 168, 16, stride=2),
    _square("ConvNeXt-B", 7, 96, 128, 2),
    _square("ConvNeXt-B", 7, 14, 512, 1),
    _square("ConvNeXt-L", 7, 12, 1536, 256, dtype="bfloat16"),
    _square("ConvNeXt-T", 7, 28, 192, 32, channels_first=True),
    _square("ConvMixer", 9, 32, 768, 16),
    _square("SegFormer-B2", 3, 128, 256, 1),
    _square("VAN", 7, 28, 128, 64, dilation=3),
    Layer("InceptionNeXt", (64, 56, 56, 16), (1, 11)),
    Layer("SegNeXt", (16, 64, 64, 128), (21, 1)),
    _square("RepLKNet", 27, 14, 512, 8),
    Layer("SLaK", (32, 56, 56, 96), (51, 5)),
    Layer("Conformer", (16, 400, 256), (15,)),
    Layer("QuartzNet", (32, 800, 512), (63,)),
    Layer("Mamba", (1, 32768, 1536), (4,), causal=True, dtype="bfloat16"),
    Layer("Conv-TasNet", (4, 4000, 512), (3,), dilation=64, dtype="float32"),
    Layer("X3D", (4, 16, 14, 14, 216), (3, 3, 3)),
    Layer("MedNeXt", (1, 64, 64, 64, 64), (5, 5, 5)),
]

SUITES = {"main": MAIN, "awkward": AWKWARD, "others": OTHERS}

# For `large_filters`, which leaves XLA out: it takes minutes over the longest of these.
LARGE = [
    *(layer for layer in MAIN + OTHERS if math.prod(layer.taps) > 100),
    *(Layer("causal", (8, 4096, 512), (taps,), causal=True) for taps in (256, 1024, 4096)),
    _square("31x31", 31, 56, 128, 64, dtype="float32"),
    Layer("causal", (8, 4096, 512), (1024,), causal=True, dtype="float32"),
]
