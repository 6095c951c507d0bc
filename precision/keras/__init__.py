"""Mixed precision for Keras 3 on its JAX back end."""

try:
    import keras  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"precision.keras needs Keras 3 on JAX, but importing it failed ({error}); "
        "pip install keras, and set KERAS_BACKEND=jax"
    ) from error

from precision.keras.checking import search, verify
from precision.keras.monitor import Monitor
from precision.keras.training import autocast

__all__ = ["Monitor", "autocast", "search", "verify"]
