"""Names each op's layer. In a model made of stock layers, they all share one line of the user's."""

import collections
import re
from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from jconv.ir.program import Op, Program, Value
from jconv.rounding import FULL_PRECISION_SCOPE

# Scopes that say what kind of work this is, and not which layer's: JAX's, einsum's, Equinox's and our own.
_GENERIC_SCOPE = re.compile(rf"rematted_computation|checkpoint|{FULL_PRECISION_SCOPE}|eqx\..*|.*->.*|[\w.]*,[\w.,]*")
_PRODUCT = re.compile(r"dot_general|conv_general|^jconv_")
_USUAL_WEIGHT = re.compile(r"\b(w\d*|weights?|kernel|filters?|params|model)\b", re.IGNORECASE)


def layer_names(program: Program, paths: Sequence[str] = ()) -> dict[Op, str]:
    """The layer of each op of `program.walk()`. `paths` names the program's inputs.

    That is the op's name scope, or the path of the weight that it reads if the scope is missing or holds other layers
    too. An op with neither is "after" the last weight upstream, and "" if there is none.

    Examples:
      >>> from jconv.ir.tracing import trace
      >>> program = trace(lambda w, x: jnp.sin(x @ w), [jnp.eye(2), jnp.eye(2)]).program
      >>> list(layer_names(program, ["params/head", "x"]).values())
      ['params/head', 'after params/head']
    """
    ops, read = list(program.walk()), _weights_read(program, paths)
    scopes = {op: "/".join(scope for scope in op.scopes if not _GENERIC_SCOPE.fullmatch(scope)) for op in ops}
    products = collections.defaultdict(set)
    for op, path in read.items():
        if _PRODUCT.search(op.name):
            products[scopes[op]].add(path)

    names: dict[Op, str] = {}
    touched: dict[tuple[str, Value], str] = {}  # The layer that used or made a value at a line.
    upstream: dict[Value, tuple[int, str]] = {}  # The last op before a value that read a weight, and that weight.
    for position, op in enumerate(ops):
        before = max((upstream[value] for value in op.inputs if value in upstream), default=(-1, ""))
        last = (position, read[op]) if op in read else before
        upstream.update(dict.fromkeys([*op.outputs, *(v for body in op.bodies for v in body.program.inputs)], last))
        by_weight = read.get(op) or (last[1] and f"after {last[1]}")
        names[op] = scopes[op] if scopes[op] and len(products[scopes[op]]) < 2 else by_weight or scopes[op]
        if not op.is_backward:
            touched.update(((op.source, value), names[op]) for value in [*op.inputs, *op.outputs])
        elif op not in read:  # A derivative has the line of the op that it came from, and reads what that op saved.
            names[op] = next((touched[op.source, v] for v in op.inputs if (op.source, v) in touched), names[op])
    return names


def _weights_read(program: Program, paths: Sequence[str]) -> dict[Op, str]:
    """The ops that read a weight, as it is or reshaped or scaled. Weights are in an argument that gives a filter."""
    derived = {value: path for value, path in zip(program.inputs, paths) if _is_float(value)}
    candidates: dict[Op, str] = {}
    _follow(program, derived, candidates)
    root = lambda path: path.partition("/")[0]
    roots = {root(path) for op, path in candidates.items() if _PRODUCT.search(op.name) and not op.is_backward}
    return {op: path for op, path in candidates.items() if root(path) in roots}


def _follow(program: Program, derived: dict[Value, str], candidates: dict[Op, str]) -> None:
    for op in program.ops:
        for body in op.bodies:
            operands = (op.inputs[i] for i in body.operands)
            derived.update((inner, derived[v]) for inner, v in zip(body.program.inputs, operands) if v in derived)
            _follow(body.program, derived, candidates)
        if op.bodies or not (found := [derived[value] for value in op.inputs if value in derived]):
            continue
        # Where a weight meets the batch, only their names tell them apart.
        candidates[op] = max(reversed(found), key=lambda path: (bool(_USUAL_WEIGHT.search(path)), path.count("/")))
        if len(set(found)) == 1 and not _PRODUCT.search(op.name) and not _reads_other_arrays(op, derived):
            derived.update(dict.fromkeys(op.outputs, found[0]))


def _reads_other_arrays(op: Op, derived: Mapping[Value, str]) -> bool:
    is_lookup = op.name == "gather"  # An embedding's rows are activations.
    return is_lookup or any(
        v not in derived and v.constant is None and _is_float(v) and v.aval.shape for v in op.inputs
    )


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(getattr(value.aval, "dtype", bool), jnp.floating)
