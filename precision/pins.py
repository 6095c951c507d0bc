"""Finds the ops that a policy's `keep` pins to float32, and writes the pin for a given op."""

import fnmatch
import itertools
import os
import re
from collections.abc import Iterable, Sequence

from jconv import errors
from jconv.ir import source
from jconv.ir.program import Op, Program, Value
from jconv.transforms.products import PRODUCTS
from precision.policy import Policy

_LINE = re.compile(r"(?P<file>.+):(?P<line>\d+)")
_NARROWED = re.compile(r"(?P<place>.+):(?P<op>[a-z][\w-]*)(?:#(?P<use>[1-9]\d*))?")


class Pins:
    """Matches pins against one program. `paths` names its inputs."""

    def __init__(self, program: Program, paths: Sequence[str] = ()) -> None:
        self._ops = list(program.walk())
        self._program, self._paths = program, dict(zip(program.inputs, paths))

    def kept(self, policy: Policy, *, warn: bool = False) -> dict[Op, str]:
        """Each op that the policy pins, with its pin."""
        kept: dict[Op, str] = {}
        for pin in policy.keep:
            matches = self.matches(pin)
            if warn and not matches:
                errors.warn(
                    f"the pin {pin!r} in the policy's keep matches no name scope, parameter or line of this function, "
                    "so it keeps nothing in float32; if the code has moved, correct it or run precision.search again"
                )
            kept = dict.fromkeys(matches, pin) | kept
        return kept

    def matches(self, pin: str) -> list[Op]:
        if (whole := self._at(pin)) or not (narrowed := _NARROWED.fullmatch(pin)):
            return whole
        found = [op for op in self._at(narrowed["place"]) if op.name == narrowed["op"]]
        return found[int(use) - 1 : int(use)] if (use := narrowed["use"]) else found

    def only(self, op: Op) -> str:
        """A pin that holds `op` alone. Counting uses is the last resort, since any edit of the model may change it."""
        line, scope = os.path.basename(op.source) if op.frames else "*", "/".join(op.scopes)
        parameters = (self._paths[value] for value in op.inputs if value in self._paths)
        # A library's line, which is all that a Keras model may have, moves with its version.
        places = [line, scope] if any(frame.is_user for frame in op.frames) else [scope, line]
        candidates = [pin for place in places if place for pin in (place, f"{place}:{op.name}")]
        for pin in itertools.chain(candidates, reversed(list(parameters))):
            if pin and self.matches(pin) == [op]:
                return pin
        return f"{line}:{op.name}#{self.matches(f'{line}:{op.name}').index(op) + 1}"

    def covering(self, ops: Sequence[Op]) -> str:
        """One pin for `ops`: their line's, if they are several and share one, as in a loop. Else the first op's."""
        line = os.path.basename(ops[0].source) if ops[0].frames and len(set(ops)) > 1 else None
        shared = (pin for pin in (f"{line}:{ops[0].name}", line) if line and pin and set(ops) <= set(self.matches(pin)))
        return next(shared, None) or self.only(ops[0])

    def _at(self, place: str) -> list[Op]:
        if found := _LINE.fullmatch(place):
            line, suffix = int(found["line"]), os.sep + os.path.normpath(found["file"]).lstrip(os.sep)
            is_named = lambda frame: (os.sep + frame.file).endswith(suffix) or source.shorten(str(frame)) == place
            is_there = lambda frame: frame.line == line and is_named(frame)
            return [op for op in self._ops if any(map(is_there, op.frames))]
        in_scope = [op for op in self._ops if _has_segments("/".join(op.scopes), place)]
        parameters = {value for value, path in self._paths.items() if _has_segments(path, place)}
        return list(dict.fromkeys(in_scope + (_readers(self._program, parameters) if parameters else [])))


def _has_segments(path: str, pattern: str) -> bool:
    """Whether the glob `pattern` matches consecutive whole segments of `path`."""
    literal = f"/{pattern}/" in f"/{path}/"  # A name may hold brackets.
    return literal or fnmatch.fnmatchcase(f"/{path}/", f"*/{pattern.strip('/')}/*")


def _readers(program: Program, parameters: Iterable[Value]) -> list[Op]:
    """The ops that read a parameter, as it is or reshaped, scaled or masked, up to where it meets other arrays."""
    derived, found = set(parameters), []
    for op in program.ops:
        if derived.isdisjoint(op.inputs):
            continue
        for body in op.bodies:
            inner = [value for value, i in zip(body.program.inputs, body.operands) if op.inputs[i] in derived]
            found += _readers(body.program, inner)
        if not op.bodies:
            found.append(op)
        others = [value for value in op.inputs if value not in derived and value.constant is None]
        if op.name not in PRODUCTS and not any(value.dtype == "float32" and value.aval.shape for value in others):
            derived.update(op.outputs)
    return found
