"""Attention that a model writes out goes to cuDNN's fused kernel, which never writes the logits.

Masks and biases become the one bias that the kernel takes. It adds that to the logits, where a mask replaces them, so
a row that is wholly masked is given a query of zeros. A key that no query sees is zeroed. So is one that is not finite,
which spoils the queries that see it instead.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jconv.algorithms import cudnn_attention
from jconv.ir import spellings
from jconv.ir.program import Op, Value
from jconv.planning import options
from jconv.primitives import attention, sharding
from jconv.transforms.fusion import axes, card, softmax
from jconv.transforms.fusion.axes import Named, Names
from jconv.transforms.fusion.graph import Fused, Graph, Rewrite
from jconv.transforms.fusion.pattern import Pattern
from jconv.transforms.fusion.softmax import Step, Term

_LEAST_LENGTH = 32  # The kernel's tiles are of 64 queries and keys, or more.
_MOST_WIDTH = 128
_LOWEST_BIAS = {"float16": -(2.0**15), "bfloat16": -(2.0**41)}  # cuDNN mishandles a row of lower ones.
_WIDTH = "width"


class _Roles(NamedTuple):
    """The names of the axes. `groups` are those along which several queries share a head of keys."""

    batch: Names
    heads: Names
    groups: Names
    queries: Hashable
    keys: Hashable


def _match(graph: Graph, root: Op) -> Rewrite | str | None:
    """The root is a softmax's division, or the call that holds all of `jax.nn.softmax`."""
    div, inside = root, list[Op]()
    if root.name != "div":
        if not spellings.is_stock_softmax(root):
            return None
        graph, inside = graph.opening(root)
        div = next(op for op in inside if op.name == "div")
    weights = Named.of(div.outputs[0], range(div.outputs[0].aval.ndim))
    reader = softmax.Reader(graph, weights.long)
    if len(weights.long) < 2 or not (found := reader.softmax(div, weights)) or not (device := card.current()):
        return None
    logits, keys = found
    first, second = reader.product(logits), _next_product(graph, weights, reader.ops)
    if first is None:
        return second and "its logits are not a product with only scales, biases and masks of -1e4 or less"
    scores, products, steps = first
    if second is None:
        is_batched = scores.params["dimension_numbers"][1][0]
        return "its weights have another user, or a step such as dropout" if is_batched else None
    mixing, weights, zeroings = second
    if zeroings:
        if not (steps and all(_hides_the_same(graph, steps[-1], mask) for mask in zeroings)):
            return "its weights are set to zero, as by dropout, other than where its last mask writes -inf"
        steps[-1] = steps[-1]._replace(empties=True)
    if not (factors := _factors(scores, products, keys)) or not (mixed := _mixed(mixing, weights, factors[1], keys)):
        return "its products do not pair queries, keys and values along one axis each"
    (q, k), (v, y), ops = factors, mixed, frozenset([*reader.ops, *inside, root, scores, mixing])
    if not all(map(graph.is_free, ops)):
        return "one of its ops is pinned"
    if not all(graph.only_feeds(value, ops) for op in ops - {mixing} for value in op.outputs):
        return "its logits or its weights have another user, so they are written anyway"
    dtype, *others = {
        graph.dtypes.stored(y.value),
        *(graph.dtypes.read(op, i) for op in (scores, mixing) for i in (0, 1)),
    }
    if others or dtype.name not in _LOWEST_BIAS:
        return "its products are not both in float16, or both in bfloat16"
    if (device.compute_capability or (0, 0)) < cudnn_attention.LEAST_CAPABILITY or options.current().deterministic:
        return "cuDNN's kernel needs compute capability 8.0, and its gradients are not deterministic"
    if not all(isinstance(n, int) and n for each in (q, k, v) for n in each.value.aval.shape):
        return "one of its sizes is symbolic, or zero"
    roles = _roles(q, k, keys)
    if reason := _why_not(roles, q, k, v, steps):
        return reason

    scale, rest = 1.0, list[tuple[Step, Term]]()
    for step in steps:
        if step.kind in ("mul", "div") and (known := softmax.number(graph, step.term.value)) and 0 < known < math.inf:
            scale *= known if step.kind == "mul" else 1 / known
        else:
            rest.append((step, Term.of(graph, step.term)))
    if any(keys in leaf.names for step, term in rest if step.kind in ("mul", "div") for leaf in term.leaves):
        return "its logits are scaled by a number for each key"
    q, scale = _unscaled(graph, q, scale)

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        return [_attend(arrays, roles, (q, k, v), y, rest, scale, dtype)]

    inputs = [each.value for each in (q, k, v, *(leaf for _, term in rest for leaf in term.leaves))]
    inputs = list(dict.fromkeys(inputs))
    if any(graph.producers.get(value) in ops for value in inputs):
        return "it reads its logits or its weights twice"
    replaced = ops.difference(inside)
    fused = Fused(scores.eqn, inputs, scores.parent, outputs=[y.value], compute=compute, unrounded=replaced - {mixing})
    return Rewrite(fused, replaced, [mixing])


def _next_product(graph: Graph, weights: Named, passed: list[Op]) -> tuple[Op, Named, list[Term]] | None:
    """With its operand, and the masks that write zeros into the weights on the way."""
    masks = list[Term]()
    while len(users := graph.users[weights.value]) == 1:
        (op,) = users
        if op.name == "dot_general":
            return op, weights, masks
        if softmax.is_mask(graph, op, 0):
            masks.append(Term.of(graph, Named.of(op.inputs[0], weights.names)))
            weights = Named(op.outputs[0], weights.names)
        elif moved := axes.result(op, weights):
            weights = moved
        else:
            break
        passed.append(op)
    return None


def _hides_the_same(graph: Graph, step: Step, mask: Term) -> bool:
    return step.kind == "mask" and step.keeps and step.fill == -math.inf and Term.of(graph, step.term) == mask


def _factors(op: Op, result: Named, keys: Hashable) -> tuple[Named, Named] | None:
    """The queries and the keys."""
    (contracted, batch), names, factors = op.params["dimension_numbers"], iter(result.names), []
    shared = [next(names) for _ in batch[0]]
    for value, summed, paired in zip(op.inputs, contracted, batch):
        known = dict(zip(paired, shared)) | dict.fromkeys(summed, _WIDTH)
        factors.append(Named.of(value, [known[i] if i in known else next(names) for i in range(value.aval.ndim)]))
    q, k = factors[::-1] if keys in factors[0].names else factors
    return (q, k) if k.long.count(_WIDTH) == 1 and set(k.long) - set(q.long) == {keys} < set(k.long) else None


def _mixed(op: Op, weights: Named, k: Named, keys: Hashable) -> tuple[Named, Named] | None:
    """The values, and the result."""
    (contracted, batch), own = op.params["dimension_numbers"], op.inputs.index(weights.value)
    value, taken = op.inputs[1 - own], (*contracted[own], *batch[own])
    known = dict(zip((*contracted[1 - own], *batch[1 - own]), (weights.names[i] for i in taken)))
    v = Named.of(value, [known.get(i, _WIDTH) for i in range(value.aval.ndim)])
    if [weights.names[i] for i in contracted[own]] != [keys] or sorted(v.long, key=str) != sorted(k.long, key=str):
        return None
    free = [[name for i, name in enumerate(each.names) if i not in at] for each, at in ((weights, taken), (v, known))]
    return v, Named(op.outputs[0], (*(weights.names[i] for i in batch[own]), *free[own], *free[1 - own]))


def _extent(named: Named, name: Hashable) -> int:
    return named.value.aval.shape[named.names.index(name)] if name is not None else 1


def _roles(q: Named, k: Named, keys: Hashable) -> _Roles:
    """Any reading gives the same values. This one needs no copy of arrays that lie as is usual."""
    shared, rows = ([name for name in q.long if name != _WIDTH and (name in k.names) == s] for s in (True, False))
    queries = max(rows, key=lambda name: _extent(q, name), default=None)
    count = len(shared) - (bool(shared) and shared[-1] != q.names[0])
    return _Roles(tuple(shared[:count]), tuple(shared[count:]), tuple(n for n in rows if n != queries), queries, keys)


def _why_not(roles: _Roles, q: Named, k: Named, v: Named, steps: Sequence[Step]) -> str | None:
    lengths, width = (_extent(q, roles.queries), _extent(k, roles.keys)), _extent(q, _WIDTH)
    is_scale = [step.kind in ("mul", "div") for step in steps]
    splits = [axes.split_names(each) for each in (q, k, v)]
    if width % 8 or width > _MOST_WIDTH or width != _extent(v, _WIDTH):
        return f"its heads are not all of one width, a multiple of 8 up to {_MOST_WIDTH}"
    if min(lengths) < _LEAST_LENGTH:
        return f"it has fewer than {_LEAST_LENGTH} queries or keys"
    if is_scale != sorted(is_scale, reverse=True):
        return "its logits are scaled after a bias or a mask"
    if not all(is_scale) and any(n % 2 for n in lengths):
        return "it has a bias or a mask, and an odd number of queries or keys"
    shifts = steps[sum(is_scale) :]
    if any(step.kind != "mask" for step in shifts) and any(_erasing(shifts) < step.fill < 0 for step in shifts):
        return "its bias could be as low as what its mask writes, and masked keys would then count; mask with -1e9"
    if splits.count(splits[0]) != 3 or not set(roles.batch).issuperset(splits[0]):
        return "more than its batch is split over the mesh"
    return None


def _unscaled(graph: Graph, q: Named, scale: float) -> tuple[Named, float]:
    """Flax and Equinox divide the queries, which the kernel does for nothing."""
    op = graph.producers.get(q.value)
    if op is None or op.name not in ("mul", "div") or not graph.is_free(op) or op.inputs[0].aval != q.value.aval:
        return q, scale
    known = softmax.number(graph, op.inputs[1])
    factor = known and (known if op.name == "mul" else 1 / known)
    is_rounded_anyway = graph.dtypes.stored(op.inputs[0]).itemsize == 2
    return (Named(op.inputs[0], q.names), scale * factor) if factor and factor > 0 and is_rounded_anyway else (q, scale)


def _attend(
    arrays: dict[Value, Any],
    roles: _Roles,
    operands: Sequence[Named],
    y: Named,
    steps: Sequence[tuple[Step, Term]],
    scale: float,
    dtype: Any,
) -> jax.Array:
    batch, heads, groups, queries, keys = roles
    rows = (*batch, *heads, *groups, queries)  # The logits' axes, but for the keys.
    q_order, k_order = (*batch, queries, *heads, *groups, _WIDTH), (*batch, keys, *heads, _WIDTH)
    q, k, v = (axes.arranged(arrays[x], names, o) for (x, names), o in zip(operands, (q_order, k_order, k_order)))
    by_query = lambda array: jnp.moveaxis(array, len(rows) - 1, len(batch))
    merged = lambda array: array.reshape(*array.shape[: len(batch) + 1], -1, array.shape[-1]).astype(dtype)

    terms = [(step, term.read(arrays, (*rows, keys))) for step, term in steps]
    for step, factor in terms:
        if step.kind in ("mul", "div"):
            q = q.astype(jnp.float32) * by_query(factor if step.kind == "mul" else 1 / factor.astype(jnp.float32))
    biases = []
    if shifts := [(step, term) for step, term in terms if step.kind not in ("mul", "div")]:
        bias, is_kept, is_masked = _one_bias(shifts, dtype)
        q = jnp.where(by_query(is_masked), 0, q)
        if is_kept.ndim:
            is_bad = ~jnp.isfinite(k.astype(dtype)).all(-1, keepdims=True)
            by_key = jnp.expand_dims(jnp.moveaxis(is_bad, len(batch), -2), range(-2 - len(groups), -2))
            is_seen = jnp.moveaxis(is_kept.any(range(-2 - len(groups), -1)), -1, len(batch))[..., None]
            q = q * jnp.where(by_query(_sees(is_kept, by_key, dtype)), jnp.nan, 1)
            k = jnp.where(is_seen & ~is_bad, k, 0)
        shape, own = bias.shape[: len(batch)], bias.shape[len(batch) : -2]
        own = own if math.prod(own) == 1 else q.shape[len(batch) + 1 : -1]
        lengths = q.shape[len(batch)], k.shape[len(batch)]
        biases.append(jnp.broadcast_to(bias, shape + own + lengths).reshape(*shape, -1, *lengths))
    result = attention.attend(*map(merged, (q, k, v)), *biases, scale=scale)
    result = result.reshape(q.shape)
    if shifts and shifts[-1][0].empties:
        result = result * by_query(shifts[-1][1].any(-1, keepdims=True)).astype(dtype)
    return axes.arranged(result, q_order, y.names)


def _sees(is_kept: jax.Array, by_key: jax.Array, dtype: Any) -> jax.Array:
    """Whether each row keeps any of these keys. As a product, it costs what one more channel of the values would."""
    is_kept = jnp.broadcast_to(is_kept, (*is_kept.shape[:-1], by_key.shape[-2]))
    for axis in range(is_kept.ndim - 2):
        if is_kept.shape[axis] > 1:
            is_kept = sharding.resplit(is_kept, axis, sharding.split_along(by_key, axis))
    return is_kept.astype(dtype) @ by_key.astype(dtype) > 0


def _one_bias(steps: Sequence[tuple[Step, jax.Array]], dtype: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A bias in `dtype` whose rows peak at zero, what the masks keep, and which rows' weights ignore their logits."""
    bias, is_kept = jnp.float32(0), jnp.bool(True)
    for step, term in steps:
        if step.kind == "mask":
            bias, is_kept = jnp.where(term == step.keeps, bias, step.fill), is_kept & (term == step.keeps)
            bias = jnp.where(term.any(-1, keepdims=True), bias, 0) if step.empties else bias
        else:
            bias = (bias + (term if step.kind == "add" else -term)).astype(step.dtype).astype(jnp.float32)
    peak = lax.stop_gradient(bias.max(-1, keepdims=True))
    counts = is_kept & (bias - peak > softmax.MASKED / 2)
    is_masked = ~counts.any(-1, keepdims=True) | (peak <= _erasing(step for step, _ in steps))
    return jnp.maximum(bias - peak, _LOWEST_BIAS[dtype.name]).astype(dtype), is_kept, is_masked


def _erasing(steps: Iterable[Step]) -> float:
    """A bias so low that the sum's last digit is worth 16, which rounds the logits away."""
    return -16 / max(float(jnp.finfo(step.dtype).eps) for step in steps)


PATTERN = Pattern("attention", ("div", "custom_jvp_call"), _match)
