"""Notes what was not fused and why, while `explain` traces a function."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax.extend import source_info_util

from jconv.ir import source
from jconv.ir.program import Op


class Miss(NamedTuple):
    pattern: str
    source: str
    name: str
    reason: str


class _Log:
    """Hashed by identity, so each is a new key to `jit`, and no cached trace hides its misses."""

    def __init__(self) -> None:
        self.misses: list[Miss] = []


_log = jax.make_user_context(None)


@contextlib.contextmanager
def recording() -> Iterator[list[Miss]]:
    """Yields a list of the misses in whatever is traced meanwhile."""
    with _log(log := _Log()):
        yield log.misses


def note(pattern: str, reason: str, op: Op | None = None) -> None:
    """At `op`, or else at the call that is being traced."""
    if _log.value and op:
        _log.value.misses.append(Miss(pattern, op.source, "/".join(op.scopes), reason))
    elif _log.value:
        here = source_info_util.current()
        line, scopes = source.users_line(source.frames(here.traceback)), source.scopes(here.name_stack)
        _log.value.misses.append(Miss(pattern, line, "/".join(scopes), reason))
