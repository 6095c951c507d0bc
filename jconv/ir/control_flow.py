"""Rules that rebuild control flow around its rewritten bodies. Operands may have changed dtype; carries may not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax import lax
from jax.extend import source_info_util

from jconv import compat

if TYPE_CHECKING:
    from jconv.ir.interpreter import Interpreter
    from jconv.ir.program import Op


def _body(interpreter: Interpreter, op: Op, index: int = 0) -> Callable[..., tuple[Any, ...]]:
    return lambda *args: tuple(interpreter.run(op.bodies[index].program, args))


def _staged(f: Callable[..., Any], args: Sequence[Any], like: Any) -> tuple[Any, Sequence[Any]]:
    """`f` as a jaxpr of the kind of `like`, and what `f` closes over, which that jaxpr takes before `args`."""
    with source_info_util.reset_name_stack():
        jaxpr, consts = compat.open_jaxpr(jax.make_jaxpr(f)(*args))
        closed = jax.make_jaxpr(lambda consts, args: jax.core.eval_jaxpr(jaxpr, consts, *args))(consts, args)
    return closed if type(closed) is type(like) else compat.open_jaxpr(closed)[0], consts


def scan_carries(op: Op) -> range:
    consts, carried = compat.scan_arity(op.params)
    return range(consts, consts + carried)


def scan(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    carried, body = scan_carries(op), _body(interpreter, op)
    consts, initial, xs = args[: carried.start], args[carried.start : carried.stop], args[carried.stop :]

    def step(carry: Any, x: Any) -> Any:
        results = body(*consts, *carry, *x)
        return results[: len(carried)], results[len(carried) :]

    settings = {key: op.params[key] for key in ("length", "reverse", "unroll")}
    final, ys = lax.scan(step, tuple(initial), tuple(xs), **settings)
    return [*final, *ys]


def while_carries(op: Op) -> range:
    return range(op.params["cond_nconsts"] + op.params["body_nconsts"], len(op.inputs))


def while_loop(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    """Bound anew, since under `vmap` the test may give an array, which `lax.while_loop` would refuse."""
    split, start = op.params["cond_nconsts"], while_carries(op).start
    body = functools.partial(_body(interpreter, op, 0), *args[split:start])
    test = functools.partial(_body(interpreter, op, 1), *args[:split])
    body, body_consts = _staged(body, args[start:], op.params["body_jaxpr"])
    test, test_consts = _staged(test, args[start:], op.params["cond_jaxpr"])
    changes = dict(body_jaxpr=body, body_nconsts=len(body_consts), cond_jaxpr=test, cond_nconsts=len(test_consts))
    return op.bind([*test_consts, *body_consts, *args[start:]], **changes)


def cond(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    branches = [_body(interpreter, op, index) for index in range(len(op.bodies))]
    if op.params.get("branches_platforms") is None:
        if len(branches) == 2:  # XLA copies what a switch only passes on, and launches more to find its branch.
            return lax.cond(args[0] != 0, *branches[::-1], *args[1:])
        return lax.switch(args[0], branches, *args[1:])
    # This is lax.platform_dependent, whose other branches must never be lowered.
    by_platform = {
        platform: branch
        for platforms, branch in zip(op.params["branches_platforms"], branches)
        for platform in platforms or ("default",)
    }
    return lax.platform_dependent(*args[1:], **by_platform)


def checkpoint(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    settings = compat.settings(op.eqn)
    prevent_cse, policy = settings.get("prevent_cse", True), settings["policy"]
    guarded = prevent_cse if isinstance(prevent_cse, tuple) else (prevent_cse,) * len(args)
    if settings.get("differentiated"):
        guarded = tuple(guard and isinstance(v.aval, jax.core.ShapedArray) for guard, v in zip(guarded, op.inputs))
        # A new checkpoint has no barrier until it is differentiated, and XLA would merge it with the forward pass.
        behind = iter(lax.optimization_barrier([arg for arg, guard in zip(args, guarded) if guard]))
        args = [next(behind) if guard else arg for arg, guard in zip(args, guarded)]
    policy = policy and interpreter.checkpoint_policy(policy)
    return jax.checkpoint(_body(interpreter, op), prevent_cse=any(guarded), policy=policy)(*args)


def shard_map(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    settings = {key: op.params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
    return jax.shard_map(_body(interpreter, op), axis_names=op.params["newly_manual_axes"], **settings)(*args)


def placing_jit(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    in_shardings, out_shardings = (
        tuple(sharding if isinstance(sharding, jax.sharding.Sharding) else None for sharding in op.params[key])
        for key in ("in_shardings", "out_shardings")
    )
    return jax.jit(_body(interpreter, op), in_shardings=in_shardings, out_shardings=out_shardings)(*args)


def annotated_call(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    """A call whose other parameters are for XLA, and say nothing of its operands."""
    key = "call_jaxpr" if "call_jaxpr" in op.params else "jaxpr"
    jaxpr, consts = _staged(_body(interpreter, op), args, op.params[key])
    return op.bind([*consts, *args], **{key: jaxpr})


def run_state(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    refs = [jax.new_ref(arg) for arg in args]
    _body(interpreter, op)(*refs)
    return [ref[...] for ref in refs]


def solver_parts(op: Op) -> list[tuple[str, range, range]]:
    """The functions of a `custom_linear_solve`, the solver first, each with its own operands and the shared ones."""
    lengths, own, start = op.params["const_lengths"], {}, 0
    for part, length in zip(lengths._fields, lengths):
        own[part], start = range(start, start + length), start + length
    present = (part for part in dict.fromkeys(["solve", *own]) if getattr(op.params["jaxprs"], part) is not None)
    return [(part, own[part], range(start, len(op.inputs))) for part in present]


def linear_solve(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    jaxprs, lengths, consts = op.params["jaxprs"], op.params["const_lengths"], {}
    for index, (part, own, shared) in enumerate(solver_parts(op)):
        body = functools.partial(_body(interpreter, op, index), *args[own.start : own.stop])
        jaxpr, consts[part] = _staged(body, args[shared.start :], getattr(jaxprs, part))
        jaxprs, lengths = jaxprs._replace(**{part: jaxpr}), lengths._replace(**{part: len(consts[part])})
    operands = [const for part in lengths._fields for const in consts.get(part, ())]
    return op.bind([*operands, *args[shared.start :]], jaxprs=jaxprs, const_lengths=lengths)
