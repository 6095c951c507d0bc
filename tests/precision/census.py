"""Prints JAX's primitives as JSON. It is a program, so that what the tests have imported does not count."""

import gc
import importlib
import importlib.util
import inspect
import json

from jax.extend import core
from jax.interpreters import mlir

EXPERIMENTAL = """
    buffer_callback checkify compute_on custom_partitioning fused hijax pjit scheduling_groups xla_metadata
"""


def alive_after_importing(*modules):
    for module in filter(importlib.util.find_spec, modules):
        importlib.import_module(module)
    return [each for each in gc.get_objects() if issubclass(type(each), core.Primitive)]


def takes_precision(primitive):
    entry = mlir._lowerings.get(primitive)  # Nothing else names a primitive's parameters.
    return entry and "precision" in inspect.signature(entry.rule).parameters


if __name__ == "__main__":
    proper = alive_after_importing(*(f"jax.experimental.{name}" for name in EXPERIMENTAL.split()))
    everything = alive_after_importing("jax.experimental.pallas", "jconv")
    census = dict(proper=proper, products=filter(takes_precision, proper), all=everything)
    print(json.dumps({key: [each.name for each in primitives] for key, primitives in census.items()}))
