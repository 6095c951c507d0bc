"""One forward pass in float16 or int8, as each contender of `benchmarks.inference` writes it.

Every contender has its weights as constants, takes a float32 input that is on the device, and gives float32 logits.
Making a runner compiles it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

import jconv
import precision
from benchmarks import backends
from benchmarks.models import Network

_CALIBRATED = 8  # Examples that int8 is calibrated on.


class Runner(NamedTuple):
    call: Callable[[], Any]  # Starts one forward pass.
    wait: Callable[[Any], Any]  # Waits for what that gave.
    fetch: Callable[[Any], np.ndarray]
    platform: str
    compiled: Any = None


def _jax(network: Network, mode: str) -> Runner:
    model, variables = network.model, network.variables(train=False)
    if mode.startswith("hand_cast"):
        halved = lambda path, array: array if "Norm_" in path[-2] else array.astype(np.float16)
        model, variables = model.clone(dtype=jnp.float16), traverse_util.path_aware_map(halved, variables)
    variables, x = jax.device_put((variables, network.inputs()))
    forward = lambda x: model.apply(variables, x, train=False)
    if mode == "jconv":
        forward = jconv.freeze(precision.autocast(forward), x)
    elif mode == "jconv_int8":
        forward = precision.quantize_model(forward, [x[:_CALIBRATED]], example=x)
    with jax.default_matmul_precision("highest" if mode == "reference" else None):
        compiled = jax.jit(forward, compiler_options=backends.COMPILER_OPTIONS.get(mode)).lower(x).compile()
    return Runner(lambda: compiled(x), jax.block_until_ready, np.asarray, backends.jax_platform(), compiled)


def _torch(network: Network, mode: str) -> Runner:
    """Channels last, with Inductor's own freezing, as one CUDA graph. The reference runs eagerly."""
    from benchmarks.models import twins

    torch, device, platform = backends.start_torch(reference=mode == "reference")
    torch.set_grad_enabled(False)
    module = twins.twin(network, network.variables(train=False)).eval().to(device, memory_format=torch.channels_last)
    x = torch.tensor(network.inputs(), device=device)
    call = functools.partial(module, x)
    if mode == "torch_compile":
        from torch._inductor import config

        config.freezing = True  # As an option of `torch.compile` it comes too late, and nothing is frozen.
        module = module.half()
        call = functools.partial(torch.compile(lambda x: module(x.half()).float(), dynamic=False), x)
        for _ in range(3):
            call()
        if device == "cuda":
            call = _as_graph(torch, call)
    wait = lambda _: torch.cuda.synchronize() if device == "cuda" else None
    return Runner(call, wait, lambda logits: logits.cpu().numpy(), platform)


def _as_graph(torch: Any, call: Callable[[], Any]) -> Callable[[], Any]:
    """Inductor's own graphs would copy the input on each call or, told that it is static, freeze it too."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        logits = call()

    def replay(_graph_reads: Any = call) -> Any:  # A graph does not keep its operands alive.
        graph.replay()
        return logits

    return replay


RUNNERS = {
    name: functools.partial(_torch if name.startswith("torch") else _jax, mode=name)
    for name in ("hand_cast", "hand_cast_buffers", "torch_compile", "jconv", "jconv_int8")
}
REFERENCES = {"torch": functools.partial(_torch, mode="reference"), "jax": functools.partial(_jax, mode="reference")}
