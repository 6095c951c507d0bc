"""What the contenders in training and in inference share: the device, and how each is compiled."""

from typing import Any

import jax

# By the name of a JAX contender. XLA leaves cuDNN's convolutions out of its CUDA graphs unless it is told otherwise.
COMPILER_OPTIONS = {
    "hand_cast_buffers": {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,CONVOLUTION"},
    "reference": {"xla_gpu_autotune_level": 0},  # It is not timed, and autotuning is most of a compilation.
}


def has_card() -> bool:
    return jax.default_backend() == "gpu"


def jax_platform() -> str:
    return f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"


def start_torch(reference: bool) -> tuple[Any, str, str]:
    """PyTorch, its device and a description. For a reference it works in true float32, and does not autotune."""
    import torch

    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = not reference
    if not torch.cuda.is_available():
        return torch, "cpu", f"cpu, PyTorch {torch.__version__}"
    return torch, "cuda", f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
