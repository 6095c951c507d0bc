"""Libraries that some tests need, and that an environment may lack."""

import importlib
import importlib.util
import os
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
    """Imports a library, or skips the calling test. Where JCONV_REQUIRED lists the library, as in CI, it fails."""
    if not importlib.util.find_spec(name) and name not in os.environ.get("JCONV_REQUIRED", "").split(","):
        raise unittest.SkipTest(f"needs {name}")
    return importlib.import_module(name)
