"""Times Keras's `fit` on EfficientNetB0, under jconv and under Keras's own `mixed_float16`.

    python -m benchmarks.keras_fit [--batch=128] [--size=224] [--steps=50]

All start from the same weights, and each must first move them as float32 does in one step. A time is the median over
epochs of the wall time for each step, with the batch already on the device.
"""

import itertools
import os
import statistics
import time
from typing import Any

import jax
import numpy as np
from absl import app, flags

import precision

BATCH = flags.DEFINE_integer("batch", 128, "Images in the batch.")
SIZE = flags.DEFINE_integer("size", 224, "Their height and width.")
STEPS = flags.DEFINE_integer("steps", 50, "Steps in each epoch.")
LAST_LAYER = flags.DEFINE_string("last_layer", "top_activation", "Where the network ends, such as block2a_project_bn.")

_EPOCHS, _CLASSES, _RTOL = 5, 1000, 0.05

# Keras's dtype policy, and whether under jconv.
WAYS = {
    "Keras, float32": ("float32", False),
    "Keras, mixed_float16": ("mixed_float16", False),
    "jconv": ("float32", True),
    "jconv, on mixed_float16": ("mixed_float16", True),
}


def _model(policy: str) -> Any:
    import keras

    keras.utils.clear_session()
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    body = keras.applications.EfficientNetB0(include_top=False, weights=None, input_shape=(SIZE.value, SIZE.value, 3))
    for layer in body.layers:
        if isinstance(layer, keras.layers.BatchNormalization):  # See `Network.variables`.
            layer.beta.assign(np.ones(layer.beta.shape))
    features = keras.layers.GlobalAveragePooling2D()(body.get_layer(LAST_LAYER.value).output)
    model = keras.Model(body.input, keras.layers.Dense(_CLASSES)(features))
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), keras.losses.SparseCategoricalCrossentropy(True))
    return model


def _first_move(model: Any, batch: Any) -> np.ndarray:
    """Of the weights, in the first step that loss scaling does not skip."""
    weights = lambda: np.concatenate([variable.numpy() for variable in model.trainable_variables], None)
    before, others = weights(), [variable.numpy() for variable in model.non_trainable_variables]
    for _ in range(16):
        model.train_on_batch(*batch)
        if (move := weights() - before).any():
            return move
        for variable, value in zip(model.non_trainable_variables, others):
            variable.assign(value)
    raise AssertionError("every step was skipped")


def _step_ms(model: Any, batch: Any) -> float:
    def epoch_s() -> float:
        start = time.perf_counter()
        model.fit((batch for _ in itertools.count()), steps_per_epoch=STEPS.value, shuffle=False, verbose=0)
        return time.perf_counter() - start

    epoch_s()
    return 1e3 * statistics.median(epoch_s() for _ in range(_EPOCHS)) / STEPS.value


def main(_: list[str]) -> None:
    os.environ["KERAS_BACKEND"] = "jax"
    rng = np.random.default_rng(0)
    images = np.float32(rng.uniform(0, 255, (BATCH.value, SIZE.value, SIZE.value, 3)))
    batch, exact, rows = jax.device_put((images, rng.integers(_CLASSES, size=BATCH.value))), None, {}
    for name, (policy, is_ours) in WAYS.items():
        model = precision.keras.autocast(_model(policy)) if is_ours else _model(policy)
        move = _first_move(model, batch)
        exact = move if exact is None else exact
        if not (error := np.linalg.norm(move - exact) / np.linalg.norm(exact)) < _RTOL:
            raise AssertionError(f"under {name}, the first step is {error:.2g} off float32's")
        rows[name] = _step_ms(model, batch), error
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, batch {BATCH.value}, size {SIZE.value}\n")
    print("| | step, ms | against mixed_float16 | error of the first step |\n| --- | --: | --: | --: |")
    for name, (ms, error) in rows.items():
        print(f"| {name} | {ms:.1f} | {rows['Keras, mixed_float16'][0] / ms:.2f}× | {error:.2%} |")


if __name__ == "__main__":
    app.run(main)
