"""One training step, SGD with momentum, as each contender of `benchmarks.steps` writes it.

Making a trainer traces and compiles. All start from the same weights and the same batch, so that their first losses
and gradients can be compared.
"""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util

import jconv
import precision
from benchmarks import backends
from benchmarks.models import Network

LEARNING_RATE, MOMENTUM = 1e-4, 0.9
LOSS_SCALE = 2.0**10  # Low enough that no contender skips the first step, which is the one that is checked.

_JCONV = ("jconv", "jconv_bfloat16", "jconv_accelerate", "jconv_portable")

Batch = tuple[jax.Array, jax.Array]
Grads = dict[str, np.ndarray]  # By the path of the Flax model's parameter.


def half_dtype(mode: str) -> str:
    return "bfloat16" if mode.endswith("bfloat16") else "float16"


class JaxTrainer:
    """Cast by hand, the model has half layers and a fixed loss scale. jconv's is float32 under autocast.

    `jconv_accelerate` is the model cast by hand, under `accelerate`, and `jconv_portable` has no kernels.
    """

    def __init__(self, network: Network, mode: str) -> None:
        model, variables = network.model, network.variables(train=True)
        by_hand, half = mode.startswith(("hand_cast", "jconv_accelerate")), half_dtype(mode)
        batch = network.inputs(), network.labels(variables)
        params = variables.pop("params")
        optimizer = optax.sgd(LEARNING_RATE, MOMENTUM)
        if by_hand:
            model = model.clone(dtype=jnp.dtype(half))

        def loss(params: Any, stats: Any, batch: Batch) -> tuple[jax.Array, Any]:
            logits, stats = model.apply({"params": params, **stats}, batch[0], mutable=list(stats))
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), stats

        def plain_step(state: Any, batch: Batch) -> tuple[jax.Array, Any]:
            params, stats, opt_state = state
            scale = LOSS_SCALE if by_hand else 1.0
            wrapped = jconv.accelerate(loss) if mode == "jconv_accelerate" else loss
            value, backward, stats = jax.vjp(lambda params: wrapped(params, stats, batch), params, has_aux=True)
            grads = jax.tree.map(lambda grad: grad / scale, *backward(jnp.float32(scale)))
            updates, opt_state = optimizer.update(grads, opt_state)
            return value, (optax.apply_updates(params, updates), stats, opt_state)

        def autocast_step(state: Any, batch: Batch) -> tuple[jax.Array, Any]:
            params, stats, opt_state, scale = state
            grad_fn = precision.value_and_grad(precision.autocast(loss, dtype=half), has_aux=True)
            (value, new_stats), grads, scale = grad_fn(scale, params, stats, batch)
            updates, opt_state = precision.skip_nonfinite(optimizer).update(grads, opt_state)
            return value, (optax.apply_updates(params, updates), scale.select(new_stats, stats), opt_state, scale)

        step, state = plain_step, (params, variables, jax.jit(optimizer.init)(params))
        if mode in _JCONV and not by_hand:
            step, state = autocast_step, (*state, precision.LossScale(LOSS_SCALE))
        self._state, self._batch = jax.device_put((state, batch))

        start = time.perf_counter()
        target = "portable" if mode == "jconv_portable" else None
        with jax.default_matmul_precision("highest" if mode == "reference" else None), jconv.options(target=target):
            jitted = jax.jit(step, donate_argnums=0, compiler_options=backends.COMPILER_OPTIONS.get(mode))
            lowered = jitted.lower(self._state, self._batch)
        self.trace_s = time.perf_counter() - start
        self.compiled = lowered.compile()
        self.compile_s = time.perf_counter() - start - self.trace_s
        self.platform = backends.jax_platform()

    def run(self, steps: int) -> float:
        """Takes some steps, waits for them, and returns the last loss."""
        for _ in range(steps):
            value, self._state = self.compiled(self._state, self._batch)
        return float(jax.block_until_ready((value, self._state))[0])

    def first_step(self) -> tuple[float, Grads]:
        """The loss and the gradients. After one step, the momentum is the gradient."""
        value = self.run(1)
        momentum = traverse_util.flatten_dict(optax.tree_utils.tree_get(self._state[2], "trace"), sep="/")
        return value, jax.tree.map(np.array, momentum)

    def peak_bytes(self) -> int:
        """From XLA's buffer assignment: the allocator's own peak would count the autotuner's scratch."""
        if (use := self.compiled.memory_analysis()) is None:
            return 0
        return use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes - use.alias_size_in_bytes


class TorchTrainer:
    """The twin under `torch.autocast`, channels last, with a gradient scaler and a fused optimiser."""

    def __init__(self, network: Network, mode: str) -> None:
        from benchmarks.models import twins

        self._half = mode != "reference"
        torch, self._device, self.platform = backends.start_torch(reference=not self._half)
        self._torch = torch
        variables = network.variables(train=True)
        module = twins.twin(network, variables).to(self._device, memory_format=torch.channels_last)
        self._module = torch.compile(module) if mode == "torch_compile" else module
        self._optimizer = torch.optim.SGD(module.parameters(), LEARNING_RATE, MOMENTUM, fused=self._device == "cuda")
        self._scaler = torch.amp.GradScaler(self._device, init_scale=LOSS_SCALE, enabled=self._half)
        self._inputs = torch.tensor(network.inputs(), device=self._device)
        self._labels = torch.tensor(network.labels(variables), device=self._device).long().flatten()

        start = time.perf_counter()
        value = self.run(1)  # PyTorch compiles and autotunes during its first step.
        self.trace_s, self.compile_s = 0.0, time.perf_counter() - start
        weights = traverse_util.flatten_dict(variables["params"], sep="/")
        momenta = (self._optimizer.state[parameter]["momentum_buffer"] for parameter in module.parameters())
        self._first = value, dict(zip(weights, map(twins.as_flax, momenta, weights.values())))
        if self._device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def run(self, steps: int) -> float:
        for _ in range(steps):
            self._optimizer.zero_grad()
            with self._torch.autocast(self._device, self._torch.float16, enabled=self._half):
                logits = self._module(self._inputs).flatten(0, -2)
                # The loss's own mean runs in one block, which is slow over every pixel of a batch.
                value = self._torch.nn.functional.cross_entropy(logits, self._labels, reduction="none").mean()
            self._scaler.scale(value).backward()
            self._scaler.step(self._optimizer)
            self._scaler.update()
        if self._device == "cuda":
            self._torch.cuda.synchronize()
        return value.item()

    def first_step(self) -> tuple[float, Grads]:
        return self._first

    def peak_bytes(self) -> int:
        return self._torch.cuda.max_memory_allocated() if self._device == "cuda" else 0


TRAINERS = {
    name: functools.partial(TorchTrainer if name.startswith("torch") else JaxTrainer, mode=name)
    for name in ("float32", "hand_cast", "hand_cast_buffers", "hand_cast_bfloat16", "torch", "torch_compile", *_JCONV)
}
REFERENCES = {
    "torch": functools.partial(TorchTrainer, mode="reference"),
    "jax": functools.partial(JaxTrainer, mode="reference"),
}


def grad_error(got: Grads, want: Grads) -> float:
    """The relative error of the worst filter or matrix. Some vectors, like a bias before a norm, have no gradient."""
    weights = [path for path in want if path.endswith("kernel")]
    return float(np.max([np.linalg.norm(got[path] - want[path]) / np.linalg.norm(want[path]) for path in weights]))
