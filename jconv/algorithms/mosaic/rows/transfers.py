"""What the kernel's body asks of a way to move rows: `copies` with the copy engine, or `plain` loads and stores.

Each of those modules has a `Transfers`, and tells the launcher the form that it needs the arrays in: `operand`,
`output_shape` and `output`, and the `scratch_types` to add to its refs.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax

from jconv.algorithms.mosaic.rows.tiling import Index

T = TypeVar("T")

ReadTable = Callable[[str, int, int], jax.Array]
"""By name, row and the multiplier's index."""


class Step(NamedTuple):
    t: jax.Array  # Counts steps across the block's groups of images.
    repeat: jax.Array  # The group.
    n: jax.Array  # Counts the steps of the block's chunk,
    steps: range  # and is one of these.


class Rows(NamedTuple):
    """The rows of one step. Positions outside an array read as zeros, and writes to them are dropped."""

    read: Callable[[str, str, Index], jax.Array]  # By the use and the name of one of the task's streams.
    write: Callable[[str, Index, jax.Array], None]
    ahead: Any  # What the next step must be given.


class Transfers(Protocol):
    def start(self) -> Any:
        """Asks for the first rows, and returns what the first step must be given."""

    def with_tables(self, body: Callable[[ReadTable], T]) -> T: ...

    def with_outputs(self, body: Callable[["Transfers"], T]) -> T:
        """Only the transfers that `body` is given can take steps."""

    def step(self, step: Step, ahead: Any) -> contextlib.AbstractContextManager[Rows]: ...

    def barrier(self) -> None:
        """Lets each thread read what the others wrote to shared memory."""
