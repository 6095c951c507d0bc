"""A wrapper's cache of what it made for each kind of call, which says when the calls keep missing it."""

import functools
import reprlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax

from jconv import errors
from jconv.ir.calls import Skeleton

T = TypeVar("T")

_KEPT = 2048  # As many as in `jit`'s own cache.
_MANY_VALUES = 8  # A flag has fewer.


class Misses:
    """Warns, once, of an argument that makes every call compile. `jit` would have refused it or traced it."""

    def __init__(self, name: str) -> None:
        self._name, self._count = name, 0
        self._last: Skeleton | None = None

    def note(self, skeleton: Skeleton) -> None:
        changed = self._last is not None and (skeleton.unhashable or skeleton.changed_since(self._last))
        self._last = skeleton
        if not changed or is_being_staged():
            return
        before, self._count = self._count, self._count + (_MANY_VALUES if skeleton.unhashable else 1)
        if before < _MANY_VALUES - 1 <= self._count:
            errors.warn(f"{self._name} is traced and compiled anew on each call, {_cause(changed[0], skeleton)}")


def is_being_staged() -> bool:
    """Whether this is inside a `jit`, which compiles once however often it calls us."""
    return isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)


def _cause(leaf: Any, skeleton: Skeleton) -> str:
    kind = type(leaf).__name__
    if skeleton.unhashable:
        return (
            f"since it gets an unhashable {kind}; make that hashable, as with @dataclass(frozen=True), register it as "
            "a pytree, or close over it"
        )
    if isinstance(leaf, int | float | complex):
        return f"since a Python {kind} among its arguments keeps changing; pass jnp.asarray({leaf}) instead"
    return f"since it keeps getting another {kind}, now {reprlib.repr(leaf)}; make one, and pass that each time"


class SkeletonCache(Generic[T]):
    """One result of `make()` for each skeleton. It is pickled empty."""

    def __init__(self, name: str, make: Callable[[], T]) -> None:
        misses = Misses(name)

        def on_a_miss(skeleton: Skeleton) -> T:
            misses.note(skeleton)
            return make()

        self._arguments, self._cached = (name, make), functools.lru_cache(_KEPT)(on_a_miss)

    def __call__(self, skeleton: Skeleton) -> T:
        return self._cached.__wrapped__(skeleton) if skeleton.unhashable else self._cached(skeleton)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments
