"""`precision.Monitor` as a Keras callback."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import keras
import numpy as np

from jconv.ir import keras_state
from precision import monitor
from precision.health import Health
from precision.keras.checking import Check
from precision.loss_scale import LossScale


class _Reading(NamedTuple):
    """Of a `LossScaleOptimizer`."""

    scale: float
    applied: int  # The steps that were not skipped.
    streak: int  # Those since the scale last changed. Under `autocast`, below zero it counts skipped ones.


class Monitor(keras.callbacks.Callback):
    """A callback that watches `fit` as `precision.Monitor` watches a loop of your own.

    Every `every` steps, and as each epoch ends, it measures the headroom on one fixed batch, and warns if that is under
    4. `Health.scalars()` goes into the epoch's logs, so list it ahead of the callbacks that write those. Within twice
    `patience` steps of a stall, it raises a `precision.StalledError`. Other steps do not wait for the device.

    Args:
      x: one real batch, as for `precision.keras.verify`.
      y: likewise.
      sample_weight: likewise.
      training: likewise.
      every: the steps between measurements.
      patience: how many skipped steps in a row make a stall.
      log_layers: whether the logs get each layer's headroom too.
      **verify_keywords: for `precision.verify`.

    Attributes:
      health: the latest `precision.Health`; None before the first step.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        *,
        every: int = 500,
        patience: int = 50,
        log_layers: bool = True,
        sample_weight: Any = None,
        training: bool | None = None,
        **verify_keywords: Any,
    ) -> None:
        keras_state.check_back_end()
        super().__init__()
        monitor.Monitor(print, every=every, patience=patience, **verify_keywords)  # Mistakes in these should show now.
        self._given = x, y, sample_weight, training, verify_keywords
        self._every, self._patience, self._log_layers = every, patience, log_layers
        self.health: Health | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._check = Check.of(self.model, *self._given)
        self._monitor = monitor.Monitor(self._check.f, every=1, patience=self._patience, **self._check.keywords)
        self._step = self._next_measurement = self._next_reading = self._read_on = self._skipped = 0
        self._reading: _Reading | None = None

    # Any callback with `on_train_batch_end` makes Keras wait for the logs of every step.
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        is_due = self._step >= self._next_measurement
        if is_due:
            self._next_measurement = self._step + self._every
        if is_due or self._step >= self._next_reading:
            self._read()
            if is_due or self._skipped >= self._patience:
                self._measure()
        self._step += self._model.steps_per_execution

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._read()
        scalars = self._measure().scalars()
        if logs is not None:
            logs.update({name: value for name, value in scalars.items() if self._log_layers or "/" not in name})

    def _measure(self) -> Health:
        scale = None
        if self._reading is not None:
            scale = LossScale()._replace(value=jnp.float32(self._reading.scale), skipped=jnp.int32(self._skipped))
        # Reading `self.model` hands the present weights back to its variables.
        self.health = self._monitor(self._step, scale, self.model, *self._check.args[1:])
        assert self.health is not None
        return self.health

    def _read(self) -> None:
        """Without `autocast`, nothing counts skipped steps, but each halves the scale."""
        before, now = self._reading, _read_optimizer(self._model)
        if before is not None and now is not None:
            if now.streak < 0:
                self._skipped = min(-now.streak, self._step)  # Not those of an earlier `fit`.
            elif now.applied != before.applied:  # The last of them may have been skipped. How many more is not known.
                self._skipped = int(now.streak == 0 and now.scale <= before.scale)
            elif now.scale:
                self._skipped += round(math.log2(before.scale / now.scale))
            else:
                self._skipped += self._step - self._read_on
        self._reading, self._read_on = now, self._step
        self._next_reading = self._step + self._patience - self._skipped


def _read_optimizer(model: Any) -> _Reading | None:
    optimizer = model.optimizer
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return None
    # During `fit` the values are here. To hand them all back to their variables would take longer than a step.
    values = (getattr(model, "_jax_state", None) or {}).get("optimizer_variables") or optimizer.variables
    by_variable = dict(zip(map(id, optimizer.variables), values))
    wanted = optimizer.dynamic_scale, optimizer.inner_optimizer.variables[0], optimizer.step_counter
    return _Reading(*(np.asarray(by_variable[id(variable)]).item() for variable in wanted))
