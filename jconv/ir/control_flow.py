"""Rules that rebuild control flow around its rewritten bodies. Operands may have changed dtype; carries may not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax import lax

from jconv.ir.program import Op, carries

if TYPE_CHECKING:
    from jconv.ir.interpreter import Interpreter, Rule


def _body(interpreter: Interpreter, op: Op, index: int = 0) -> Callable[..., tuple[Any, ...]]:
    return lambda *args: tuple(interpreter.run(op.bodies[index].program, args))


def _scan(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    carried, body = carries(op), _body(interpreter, op)
    consts, initial, xs = args[: carried.start], args[carried.start : carried.stop], args[carried.stop :]

    def step(carry: Any, x: Any) -> Any:
        results = body(*consts, *carry, *x)
        return results[: len(carried)], results[len(carried) :]

    settings = {key: op.params[key] for key in ("length", "reverse", "unroll")}
    final, ys = lax.scan(step, tuple(initial), tuple(xs), **settings)
    return [*final, *ys]


def _while(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    split, start = op.params["cond_nconsts"], carries(op).start
    body, test = _body(interpreter, op, 0), _body(interpreter, op, 1)
    return lax.while_loop(
        lambda carry: test(*args[:split], *carry)[0],
        lambda carry: body(*args[split:start], *carry),
        tuple(args[start:]),
    )


def _cond(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    branches = [_body(interpreter, op, index) for index in range(len(op.bodies))]
    if op.params.get("branches_platforms") is None:
        return lax.switch(args[0], branches, *args[1:])
    # This is lax.platform_dependent, whose other branches must never be lowered.
    by_platform = {
        platform: branch
        for platforms, branch in zip(op.params["branches_platforms"], branches)
        for platform in platforms or ("default",)
    }
    return lax.platform_dependent(*args[1:], **by_platform)


def _checkpoint(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    prevent_cse, policy = op.params["prevent_cse"], op.params["policy"]
    guarded = prevent_cse if isinstance(prevent_cse, tuple) else (prevent_cse,) * len(args)
    if op.params["differentiated"]:
        # A new checkpoint has no barrier until it is differentiated, and XLA would merge it with the forward pass.
        behind = iter(lax.optimization_barrier([arg for arg, guard in zip(args, guarded) if guard]))
        args = [next(behind) if guard else arg for arg, guard in zip(args, guarded)]
    policy = policy and interpreter.checkpoint_policy(policy)
    return jax.checkpoint(_body(interpreter, op), prevent_cse=any(guarded), policy=policy)(*args)


def _shard_map(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    settings = {key: op.params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
    return jax.shard_map(_body(interpreter, op), axis_names=op.params["newly_manual_axes"], **settings)(*args)


def _placing_jit(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    in_shardings, out_shardings = (
        tuple(sharding if isinstance(sharding, jax.sharding.Sharding) else None for sharding in op.params[key])
        for key in ("in_shardings", "out_shardings")
    )
    return jax.jit(_body(interpreter, op), in_shardings=in_shardings, out_shardings=out_shardings)(*args)


RULES: dict[str, Rule] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "remat2": _checkpoint,
    "shard_map": _shard_map,
    "jit": _placing_jit,
}
