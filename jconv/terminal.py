"""Whether progress can be drawn and redrawn."""

import importlib.util
from typing import Any


def can_animate(console: Any) -> bool:
    """Of a rich console. In a notebook rich redraws through ipywidgets, and without that it only prints a warning."""
    return importlib.util.find_spec("ipywidgets") is not None if console.is_jupyter else console.is_terminal
