"""How far a training step's gradients are from float32's: `python -m benchmarks.accuracy [--model=...]`.

Each error is that of the worst filter. Without a card, the program that is fused for an H100 runs in lax's ops, which
round where the kernels do.
"""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
import optax
from absl import app, flags
from flax import traverse_util

import jconv
import precision
from benchmarks import models
from benchmarks.trainers import LOSS_SCALE, Grads, grad_error
from jconv.transforms.fusion import driver

MODEL = flags.DEFINE_enum("model", "efficientnet_b0", list(models.NETWORKS), "The network.")
BATCH = flags.DEFINE_integer("batch", 64, "Examples in the batch.")
SIZE = flags.DEFINE_integer("size", None, "Their size along each axis; by default the network's own.")


def _gradients(network: models.Network, dtype: str = "float32", wrap: Callable[..., Any] = lambda f: f) -> Grads:
    model, variables = network.model.clone(dtype=dtype), network.variables(train=True)

    def loss(params: Any, stats: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
        logits, _ = model.apply({"params": params, **stats}, x, mutable=list(stats))
        return LOSS_SCALE * optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    batch = network.inputs(), network.labels(variables)
    # A CPU would otherwise skip roundings that a card's kernels make.
    grad = jax.jit(jax.grad(wrap(loss)), compiler_options={"xla_allow_excess_precision": False})
    return traverse_util.flatten_dict(jax.device_get(grad(variables.pop("params"), variables, *batch)), sep="/")


def main(_: Sequence[str]) -> None:
    network = models.NETWORKS[MODEL.value].resized(BATCH.value, SIZE.value)
    with jax.default_matmul_precision("highest"):
        exact = _gradients(network)
    print("| dtype | `autocast` | cast by hand | `autocast` without fusion |\n| --- | --: | --: | --: |")
    for dtype in "float16", "bfloat16":
        autocast = lambda loss, dtype=dtype: precision.autocast(loss, dtype=dtype)
        with jconv.options(target="sm_90" if jax.default_backend() == "cpu" else None):
            found = [_gradients(network, wrap=autocast), _gradients(network, dtype)]
            with mock.patch.object(driver, "PATTERNS", ()):
                found.append(_gradients(network, wrap=autocast))
        print(f"| {dtype} |", *(f"{grad_error(grads, exact):.1%} |" for grads in found), flush=True)


if __name__ == "__main__":
    app.run(main)
