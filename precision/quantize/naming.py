"""Names a network's products, and finds those that `keep` means."""

import collections
import re
from collections.abc import Iterable

from jconv import errors
from jconv.ir import source
from jconv.ir.names import layer_names
from precision.pins import Pins
from precision.quantize.network import Network

_WRAPPER = re.compile(r"^(args/\d+|_fun)/")  # How `functools.partial` and Equinox's transforms hold a model.


def names(network: Network) -> list[str]:
    """A different one for each product."""
    paths = ["" if value in network.batch else path for value, path in zip(network.program.inputs, network.paths)]
    known = layer_names(network.program, [_WRAPPER.sub("", path) for path in paths])
    plain = [known[op] or source.shorten(op.source) for op in network.products]
    counts, seen = collections.Counter(plain), collections.Counter[str]()
    unique = []
    for name in plain:
        seen[name] += 1
        unique.append(name if counts[name] == 1 else f"{name}#{seen[name]}")
    return unique


def kept(network: Network, keep: Iterable[str]) -> dict[int, str]:
    """The products that a name or a pin in `keep` matches, each with that."""
    known, pins, found = names(network), Pins(network.program, network.paths), dict[int, str]()
    for pin in keep:
        ops = {network.products[known.index(pin)]} if pin in known else set(pins.matches(pin))
        numbers = [number for number, op in enumerate(network.products) if op in ops]
        if not numbers:
            errors.check_name("each name in keep", pin, known)
        found |= dict.fromkeys(numbers, pin)
    return found
