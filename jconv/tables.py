"""Tables that fit an 80-column terminal, and show as HTML in a notebook."""

import collections
import dataclasses
import html
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

Row = TypeVar("Row")

WIDTH = 80
MOST_ROWS = 40  # A longer table prints as a summary.
_LONGEST_NAME, _ROOM_FOR_NAMES = 20, 40  # Columns of single words, such as ops' names, are not folded while they fit.


@dataclasses.dataclass(frozen=True)
class Table:
    """Cells of plain text, with a title above and paragraphs of notes below. Nothing in them is read as markup."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    notes: Sequence[str] = ()

    def __repr__(self) -> str:
        from rich import box, console, table, text  # Importing rich takes longer than importing all of jconv.

        grid = table.Table(
            box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0)
        )
        room = _ROOM_FOR_NAMES
        for name, *cells in zip(self.header, *self.rows):
            width = max(map(len, [name, *cells]))
            is_a_name = width <= min(room, _LONGEST_NAME) and not any(" " in cell for cell in cells)
            room -= width * is_a_name
            grid.add_column(text.Text(name), overflow="fold", no_wrap=is_a_name)
        for row in self.rows:
            grid.add_row(*map(text.Text, row))
        parts = [text.Text(self.title) if self.title else None, grid if self.rows else None]
        buffer = io.StringIO()
        out = console.Console(file=buffer, width=WIDTH, color_system=None, force_jupyter=False, force_terminal=False)
        for part in (*parts, *map(text.Text, self.notes)):
            if part is not None:
                out.print(part)
        return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())

    def _repr_html_(self) -> str:
        def element(tag: str, content: str) -> str:
            # Notebooks read text between two dollar signs as mathematics.
            escaped = html.escape(content).replace("\n", "<br>").replace("$", "<span>$</span>")
            return f'<{tag} style="text-align: left">{escaped}</{tag}>'

        def line(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(element(tag, cell) for cell in cells)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        grid = f"<table><thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>" if self.rows else ""
        title = element("p", self.title) if self.title else ""
        return f"<div>{title}{grid}{''.join(element('p', note) for note in self.notes)}</div>"


class Printable:
    """Gives a class the text and the HTML of its `table()`. A dataclass must be declared with `repr=False`."""

    def table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


class Rows(Printable, Sequence[Row], Generic[Row]):
    """A sequence that prints as a table. A subclass sets `header` and `cells`, and perhaps `title` and `notes`.

    Rows that read alike are printed once, with a count. If that still leaves too many, they are counted by the
    columns in `summary` alone. `table(full=True)` has a line for each row.
    """

    header: ClassVar[Sequence[str]]
    summary: ClassVar[Sequence[str]]

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = tuple(rows)

    def cells(self, row: Row) -> Sequence[str]:
        raise NotImplementedError

    def title(self) -> str:
        return ""

    def notes(self) -> Sequence[str]:
        return ()

    def table(self, full: bool = False) -> Table:
        """What is printed; with `full`, a line for every row."""
        header, lines, notes = tuple(self.header), [tuple(self.cells(row)) for row in self], list(self.notes())
        if full or len(lines) <= MOST_ROWS:
            return Table(header, lines, self.title(), notes)
        counts = collections.Counter(lines)
        if len(counts) > MOST_ROWS:
            kept = [header.index(name) for name in self.summary]
            header, counts = tuple(self.summary), collections.Counter(tuple(line[i] for i in kept) for line in lines)
        shown = counts.most_common(MOST_ROWS) if len(counts) > MOST_ROWS else counts.items()
        omitted = len(lines) - sum(count for _, count in shown)
        left_out = f", which leaves out {omitted}" if omitted else ""
        notes.append(f"A summary of {len(lines)} rows{left_out}; .table(full=True) shows each.")
        return Table(("count", *header), [(str(count), *line) for line, count in shown], self.title(), notes)

    def __getitem__(self, index: Any) -> Any:
        return type(self)(self._rows[index]) if isinstance(index, slice) else self._rows[index]

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rows | list | tuple) and self._rows == tuple(other)


def format_bytes(count: int) -> str:
    """1536 as "1.5 KiB"."""
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count} B"
