"""The primitives. Importing this package registers their rules."""

from jconv.primitives import attention, autodiff, batching, lowering, norm, pooling  # noqa: F401
from jconv.primitives.dithered import dithered_p
from jconv.primitives.fused import (
    FUSED,
    convolve_fused,
    forward_work,
    fused_filter_grad,
    fused_grads_p,
    fused_p,
    fused_tangent_p,
)
from jconv.primitives.passes import (
    COMPOSITES,
    PRIMITIVES,
    both_grads_p,
    convolve,
    filter_grad_p,
    forward_p,
    input_grad_p,
    spec_of,
    tangent_p,
)
from jconv.primitives.prepared import prepared_p
from jconv.primitives.quantized import convolve_quantized, quantized_p

__all__ = [
    "COMPOSITES",
    "FUSED",
    "PRIMITIVES",
    "both_grads_p",
    "convolve",
    "convolve_fused",
    "convolve_quantized",
    "dithered_p",
    "filter_grad_p",
    "forward_p",
    "forward_work",
    "fused_filter_grad",
    "fused_grads_p",
    "fused_p",
    "fused_tangent_p",
    "input_grad_p",
    "prepared_p",
    "quantized_p",
    "spec_of",
    "tangent_p",
]
