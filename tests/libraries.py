"""Libraries that some tests need, and that an environment may lack."""

import importlib
import importlib.util
import unittest

import flax
import jax

# Flax NNX reads JAX's private names, so a new JAX can leave it unable to import until Flax follows.
# Up to this release NNX is known to import, and a failure is an error.
LAST_JAX_WITH_NNX = (0, 12, 1)


def import_nnx():
    """Returns `flax.nnx`, or skips the calling test if it asks a newer JAX for a name that is gone."""
    try:
        return importlib.import_module("flax.nnx")
    except ImportError as error:
        if jax.__version_info__ <= LAST_JAX_WITH_NNX or not (error.name or "").startswith("jax."):
            raise
        versions = f"Flax {flax.__version__} does not import on JAX {jax.__version__}"
        raise unittest.SkipTest(f"the NNX of {versions}: {error}") from error


def require(name):
    """Imports a library, or skips the calling test if it is not installed. CI checks that it is."""
    if not importlib.util.find_spec(name):
        raise unittest.SkipTest(f"needs {name}")
    return importlib.import_module(name)
