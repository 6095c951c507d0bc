"""Automatic mixed precision for JAX that checks its own results."""

import importlib
from typing import Any

from precision.cast.autocast import autocast, full_precision
from precision.cast.explain import explain
from precision.check.faults import Fault
from precision.check.report import Report
from precision.check.search import search
from precision.check.verify import verify
from precision.loss_scale import LossScale
from precision.monitor import HeadroomWarning, Health, Monitor, StalledError
from precision.policy import Policy
from precision.quantize.quantize_model import quantize_model
from precision.training import skip_nonfinite, value_and_grad

__all__ = [
    "Fault",
    "HeadroomWarning",
    "Health",
    "LossScale",
    "Monitor",
    "Policy",
    "Report",
    "StalledError",
    "autocast",
    "explain",
    "full_precision",
    "quantize_model",
    "search",
    "skip_nonfinite",
    "value_and_grad",
    "verify",
]


def __getattr__(name: str) -> Any:
    """`precision.keras` imports Keras, so it waits until it is used."""
    if name == "keras":
        return importlib.import_module("precision.keras")
    raise AttributeError(f"module 'precision' has no attribute {name!r}")
