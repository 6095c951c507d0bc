"""The two halves of a loss-scaled training step: taking gradients, and applying only the finite ones."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jconv.ir import calls
from precision.loss_scale import LossScale, all_finite, is_float_array, select_tree

_MISSING: Any = ...  # Unlike a new object, it is still itself once pickled.


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, axis_name: Hashable | None = None
) -> Callable[..., tuple[Any, Any, LossScale]]:
    """Like `jax.value_and_grad`, under a loss scale.

    Args:
      f: Returns a scalar loss, or with `has_aux` a pair `(loss, aux)`.
      argnums: Which of `f`'s positional arguments to differentiate. Leaves that are not floats get `None`. A Flax NNX
        module gets the gradients of its parameters, as from `nnx.grad`.
      has_aux: Whether `f` returns a pair.
      axis_name: Inside `shard_map` or `pmap`, the axes whose devices must agree on whether the step was finite.
        Gradients are not averaged over them.

    Returns:
      A function `(scale, *args, **kwargs) -> (value, grads, scale)`. The value and the gradients are unscaled. The new
      scale's `.finite` is false if the loss or a gradient is not finite; then `grads` holds such a value too, on every
      device, and NNX modules keep the state that they had.

    Examples:
      >>> grad_fn = precision.value_and_grad(lambda w: (w**2).sum())
      >>> value, grad, scale = grad_fn(precision.LossScale(), jnp.array([1.0, 2.0]))
      >>> float(value), grad.tolist(), bool(scale.finite)
      (5.0, [2.0, 4.0], True)
    """

    def scaled_loss(scale: LossScale, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        value = f(*args, **kwargs)
        if has_aux != (isinstance(value, tuple | list) and len(value) == 2):
            raise TypeError(
                "f must return a scalar loss, or with has_aux=True a pair (loss, aux); "
                f"has_aux is {has_aux} and f returned {jax.tree.structure(value)}"
            )
        return scale.scale(value[0] if has_aux else value), value

    @functools.wraps(f, assigned=("__name__", "__qualname__"), updated=())
    def step(scale: LossScale, /, *args: Any, **kwargs: Any) -> tuple[Any, Any, LossScale]:
        if not isinstance(scale, LossScale):
            raise TypeError(
                f"the first argument must be a LossScale, not {type(scale).__name__}; "
                "call value_and_grad(f)(scale, *args), starting from scale = precision.LossScale()"
            )
        positions = calls.positions(argnums, len(args), f"only {len(args)} positional arguments follow the scale")
        is_single = not isinstance(argnums, Sequence)
        variables = _nnx_variables((args, kwargs))
        before = [variable.get_raw_value() for variable in variables]
        differentiate = _grad_of_modules if variables else _grad_of_floats
        grads, value = differentiate(functools.partial(scaled_loss, scale), positions, args, kwargs)
        grads = scale.unscale(grads[0] if is_single else grads)
        scale = scale.update((value[0] if has_aux else value, grads), axis_name)
        for variable, old in zip(variables, before):
            variable.set_raw_value(scale.select(variable.get_raw_value(), old))
        # `skip_nonfinite` sees only the gradients, so they must show a fault in the loss or on another device.
        truthful = scale.finite | ~all_finite(grads)
        spoil = functools.partial(_spoilt_unless, truthful)
        return value, spoil(grads) if is_single else tuple(map(spoil, grads)), scale

    del step.__wrapped__  # `jit` would read f's signature, which lacks the scale.
    return step


def _spoilt_unless(keep: jax.Array, grads: Any) -> Any:
    """NaN in one leaf is enough. XLA can then share the check of all the others with `skip_nonfinite`'s."""
    leaves, structure = jax.tree.flatten(grads)
    if filled := [i for i, leaf in enumerate(leaves) if leaf.size]:
        smallest = min(filled, key=lambda i: leaves[i].size)
        leaves[smallest] = jnp.where(keep, leaves[smallest], jnp.nan)
    return jax.tree.unflatten(structure, leaves)


def _grad_of_floats(loss: Callable[..., Any], positions: tuple[int, ...], args: Sequence[Any], kwargs: Any) -> Any:
    def floats_of(arg: Any) -> Any:
        if isinstance(arg, float):  # A float inside a model, such as a dropout rate, is a setting and stays one.
            return arg
        return jax.tree.map(lambda leaf: leaf if is_float_array(leaf) else None, arg)

    def loss_of(floats: tuple[Any, ...]) -> Any:
        merged = list(args)
        for position, tree in zip(positions, floats):
            merged[position] = jax.tree.map(lambda old, new: old if new is None else new, args[position], tree)
        return loss(merged, kwargs)

    floats = tuple(floats_of(args[position]) for position in positions)
    if not jax.tree.leaves(floats):
        raise TypeError(f"the arguments at argnums={positions} hold no float array to differentiate")
    return jax.grad(loss_of, has_aux=True)(floats)


def _grad_of_modules(loss: Callable[..., Any], positions: tuple[int, ...], args: Sequence[Any], kwargs: Any) -> Any:
    grad = sys.modules["flax.nnx"].grad(lambda *all: loss(all[:-1], all[-1]), argnums=positions, has_aux=True)
    return grad(*args, kwargs)


def _nnx_variables(tree: Any) -> list[Any]:
    """The Flax NNX variables in `tree`, which `f` may update in place."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return []
    is_node = lambda node: isinstance(node, nnx.Pytree)
    nodes = [node for node in jax.tree.leaves(tree, is_leaf=is_node) if is_node(node)]
    return [leaf for _, leaf in nnx.iter_graph(nodes) if isinstance(leaf, nnx.Variable)]


def skip_nonfinite(optimizer: Any, axis_name: Hashable | None = None) -> Any:
    """Wraps an Optax optimiser, so that a step with an infinite or NaN gradient changes nothing.

    Such a step gives updates of zero and leaves the optimiser's state as it was: moments, step counts, schedules and
    accumulated gradients. Wrap the whole chain, with clipping and `optax.MultiSteps` inside. The state is the wrapped
    optimiser's own, so existing checkpoints still load. Its `update` takes `grads=` as well as Optax's `updates=`.

    Args:
      optimizer: An Optax gradient transformation, or an `optax.MultiSteps`.
      axis_name: Inside `shard_map` or `pmap`, the axes whose devices must agree. Not needed for gradients from
        `value_and_grad(..., axis_name=...)`, or for gradients already summed over the devices.

    Examples:
      >>> import optax
      >>> optimizer, w = precision.skip_nonfinite(optax.adam(0.1)), jnp.ones(2)
      >>> optimizer.update(jnp.array([1.0, jnp.nan]), optimizer.init(w))[0].tolist()
      [0.0, 0.0]
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"skip_nonfinite takes an Optax optimiser, such as optax.adam(1e-3); got {optimizer!r}")
    import optax

    inner = optax.with_extra_args_support(optimizer) if isinstance(optimizer, tuple) else optimizer

    def update(updates: Any = _MISSING, state: Any = _MISSING, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if updates is _MISSING:
            updates = extra.pop("grads", _MISSING)
        if updates is _MISSING or state is _MISSING:
            raise TypeError("update takes the gradients and the optimiser's state: update(updates, state, params=None)")
        finite = all_finite(updates, axis_name)
        updates, new_state = inner.update(updates, state, params, **extra)
        return select_tree(finite, (updates, new_state), (jax.tree.map(jnp.zeros_like, updates), state))

    return optax.GradientTransformationExtraArgs(optimizer.init, update)
