"""Fast, differentiable convolutions for JAX."""

from jconv import testing
from jconv._version import __version__
from jconv.errors import UnsupportedError
from jconv.ops.causal import causal_conv1d
from jconv.ops.conv import conv, conv_filter_grad, conv_input_grad, depthwise_conv, fused_conv
from jconv.ops.convert import convert_filter, from_blocked, to_blocked
from jconv.ops.deform import deform_conv
from jconv.ops.lax_conv import conv_general_dilated
from jconv.ops.masked import masked_conv, propagate_mask
from jconv.ops.quantize import Quantized, quantize
from jconv.ops.quantized import quantized_conv
from jconv.ops.transposed import conv_transpose
from jconv.ops.unshared import local_share_conv, per_sample_conv
from jconv.planning.options import options
from jconv.reports.build_info import build_info
from jconv.reports.explain import explain
from jconv.reports.plan import plan
from jconv.reports.tune import tune
from jconv.transforms.accelerate import accelerate
from jconv.transforms.freeze.pipeline import freeze
from jconv.transforms.routing import products_saveable
from jconv.transforms.to_lax import to_lax

__all__ = [
    "Quantized",
    "UnsupportedError",
    "__version__",
    "accelerate",
    "build_info",
    "causal_conv1d",
    "conv",
    "conv_filter_grad",
    "conv_general_dilated",
    "conv_input_grad",
    "conv_transpose",
    "convert_filter",
    "deform_conv",
    "depthwise_conv",
    "explain",
    "freeze",
    "from_blocked",
    "fused_conv",
    "local_share_conv",
    "masked_conv",
    "options",
    "per_sample_conv",
    "plan",
    "products_saveable",
    "propagate_mask",
    "quantize",
    "quantized_conv",
    "testing",
    "to_blocked",
    "to_lax",
    "tune",
]
