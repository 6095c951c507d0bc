"""Refuses batches and models from which no sound int8 model can be made."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jconv import errors
from jconv.ir import calls, source, tracing
from jconv.ir.program import Op, Program, Value
from jconv.transforms.products import PRODUCTS
from precision.quantize.network import Network

# What Flax raises when a model in training mode is called as for inference.
_FLAX_ERRORS = {
    "ModifyScopeVariableError": "it updates its variables",
    "TraceContextError": "it updates its variables",
    "InvalidRngError": "it asks for random numbers",
}
_EQUINOX_ERROR = "Dropout requires a key"
_MOST_BATCHES, _MOST_BYTES = 1000, 2**32  # Of an iterator. All are kept in memory.
_SUMS = ("reduce_sum", "psum", "psum_invariant")  # `vmap` turns a named axis into a number.


def checked_batches(batches: Any) -> list[Any]:
    """Copies, since a loader may fill one buffer again and again."""
    if calls.is_array(batches) or isinstance(batches, Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be a list or an iterator, but is a {type(batches).__name__}; for one, pass [batch]"
        )
    copies, size = list[Any](), 0
    for index, batch in enumerate(batches):
        if not isinstance(batches, Sized) and (index == _MOST_BATCHES or size > _MOST_BYTES):
            raise ValueError(
                f"batches has not ended after {index}, and may be endless; a few will do, as from "
                "itertools.islice(batches, 8). For more, pass a list"
            )
        copies.append(_checked(index, batch))
        size += sum(leaf.nbytes for leaf in jax.tree.leaves(copies[-1]) if calls.is_array(leaf))
    if not copies:
        raise ValueError("batches is empty; pass a few batches of real data, from which the int8 ranges are found")
    arrays = [leaf for leaf in jax.tree.leaves(copies) if calls.is_array(leaf)]
    if all(leaf.dtype.kind == "f" and leaf.size > 1 and np.ptp(np.asarray(leaf)) == 0 for leaf in arrays):
        errors.warn("each batch is one number all over, so the int8 ranges will not fit real data; pass some of that")
    return copies


def _checked(index: int, batch: Any) -> Any:
    leaves = jax.tree.leaves(batch)
    if any(isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) for leaf in leaves):
        raise TypeError(f"batch {index} has a shape but no values; pass real data, and call quantize_model outside jit")
    if not any(calls.is_array(leaf) and leaf.size for leaf in leaves):
        raise ValueError(f"batch {index} is empty, or holds no NumPy or JAX array; each must be an argument for f")
    batch = jax.tree.map(lambda leaf: jnp.array(leaf) if calls.is_array(leaf) else leaf, batch)
    for path, leaf in jax.tree.leaves_with_path(batch):
        if calls.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating) and not np.isfinite(leaf).all():
            what, where = "a NaN" if np.isnan(leaf).any() else "an infinity", calls.path_name(path)
            raise ValueError(f"batch {index} holds {what}{where and f' in {where}'}, which no range fits; leave it out")
    return batch


def check_example(example: Any) -> None:
    if example is not None and not any(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(example)):
        raise TypeError(f"example must be a batch, but is {example!r}; pass jax.ShapeDtypeStruct(shape, dtype)")


@contextlib.contextmanager
def explaining_errors(batch: Any) -> Iterator[None]:
    """Of a call of `f` on `batch`."""
    try:
        yield
    except Exception as error:
        if sign := _FLAX_ERRORS.get(type(error).__name__):
            raise _in_training(sign) from error
        if str(error).startswith(_EQUINOX_ERROR):
            raise _in_training("it asks for random numbers") from error
        shapes = jax.tree.map(lambda leaf: jax.typeof(leaf).str_short() if calls.is_array(leaf) else leaf, batch)
        error.add_note(
            f"quantize_model called f(batch), with batch = {shapes}. f must hold its weights, as "
            "functools.partial(f, weights) does, and take a batch whole: leave out any labels."
        )
        raise


def check_writes_no_state(traced: tracing.Traced) -> None:
    _, of_nnx, of_keras = traced.skeleton.fill(traced.program.outputs)
    if of_nnx or of_keras.get("variables"):
        raise _in_training("it updates its variables")


def check_does_not_train(network: Network) -> None:
    """A model without state shows its mode only in its ops."""
    sizes = {value.aval.shape[0] for value in network.batch if value.aval.shape}
    for program in network.program, *(body.program for op in network.program.walk() for body in op.bodies):
        if op := _batch_statistics(program, sizes, network.weights):
            raise _in_training(f"it normalises by the batch's own statistics at {source.shorten(op.source)}")
        if op := _random_mask(program):
            raise _in_training(f"it draws a dropout mask at {source.shorten(op.source)}")


def _random_mask(program: Program) -> Op | None:
    """Where random bits alone are compared with one number, as in `jax.random.bernoulli`."""
    draws = [op for op in program.ops if op.name == "random_bits"]
    drawn = {op.outputs[0] for op in draws}
    for op in _reached(program, draws, lambda op: all(v in drawn or v.aval.size == 1 for v in op.inputs)):
        drawn.update(op.outputs)
        if op.name == "lt":
            return op
    return None


def _batch_statistics(program: Program, sizes: set[int], weights: set[Value]) -> Op | None:
    """The root of a variance that was summed from activations, over the batch and all else but the channels."""
    activations = set(_reached(program, [op for op in program.ops if op.name in PRODUCTS], lambda _: True))
    # `vmap` of `w @ x` puts the batch second, and a square array does not show which of its axes that is.
    may_be_second = any(op.name == "dot_general" and op.inputs[0] in weights for op in program.ops)
    for op in (op for op in program.ops if op.name in _SUMS and op in activations):
        x, sums = op.inputs[0], op.outputs[0]
        if sums in weights or sums.aval.ndim != 1 or (may_be_second and sums.aval.size in sizes):
            continue
        if 0 in op.params["axes"] and x.aval.shape[0] in sizes:
            # A mean and a mean square may be stacked.
            is_small = lambda op, most=2 * sums.aval.size: all(value.aval.size <= most for value in op.outputs)
            for root in (op for op in _reached(program, [op], is_small) if op.name in ("sqrt", "rsqrt")):
                if not all(map(is_small, _reached(program, [root], lambda _: True))):
                    return root
    return None


def _reached(program: Program, starts: Iterable[Op], passes: Callable[[Op], bool]) -> Iterator[Op]:
    """The ops downstream of `starts`, through those that `passes`."""
    values = {value for op in starts for value in op.outputs}
    for op in program.ops:
        if not values.isdisjoint(op.inputs) and passes(op):
            values.update(op.outputs)
            yield op


def _in_training(sign: str) -> ValueError:
    return ValueError(
        f"f is in training mode: {sign}. Put the model in inference mode first, with model.eval() in NNX, "
        "eqx.nn.inference_mode(model) in Equinox, or a flag such as train=False"
    )
