"""Trains one unchanged Flax network on handwritten digits twice: in plain float32, and under `precision.autocast`.

The data is scikit-learn's copy of the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and
C. Kaynak: 1797 images of 8x8 pixels.
"""

import statistics
import time

import flax.linen as nn
import jax
import numpy as np
import optax
import rich.progress
from absl import app, flags, logging
from sklearn import datasets, model_selection

import jconv
import precision

EPOCHS = flags.DEFINE_integer("epochs", 15, "Passes over the training set.", lower_bound=1)
SEED = flags.DEFINE_integer("seed", 0, "Seed of the weights and of the order of the batches.")
BATCH_SIZE = 32


class Network(nn.Module):
    """A small depthwise-separable classifier. It knows nothing of jconv, or of half precision."""

    width: int = 64

    @nn.compact
    def __call__(self, x):
        x = nn.gelu(nn.Conv(self.width, (3, 3))(x))
        for _ in range(2):
            h = nn.Conv(self.width, (3, 3), feature_group_count=self.width)(x)
            x = x + nn.gelu(nn.Conv(self.width, (1, 1))(nn.LayerNorm()(h)))
        return nn.Dense(10)(x.reshape(len(x), -1))


def loss(params, batch):
    images, labels = batch
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 10), 0.1)
    return optax.softmax_cross_entropy(Network().apply(params, images), targets).mean()


def float32_step(optimizer):
    def step(params, opt_state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return value, (optax.apply_updates(params, updates), opt_state)

    return step


def autocast_step(optimizer):
    fast_loss = precision.autocast(loss)
    optimizer = precision.skip_nonfinite(optimizer)

    def step(params, opt_state, scale, batch):
        value, grads, scale = precision.value_and_grad(fast_loss)(scale, params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return value, (optax.apply_updates(params, updates), opt_state, scale)

    return step


def train(name, step, state, batches, monitor):
    """Returns the trained parameters, the median time of a step in milliseconds, and the monitor's last reading."""
    step, times_ms, health = jax.jit(step), [], None
    columns = *rich.progress.Progress.get_default_columns(), rich.progress.TextColumn("{task.fields[status]}")
    with rich.progress.Progress(*columns) as progress:
        task = progress.add_task(f"{name:<9}", total=len(batches), status="compiling")
        for i, batch in enumerate(batches):
            start = time.perf_counter()
            value, state = jax.block_until_ready(step(*state, batch))
            times_ms.append(1e3 * (time.perf_counter() - start))
            if monitor:
                params, _, scale = state
                health = monitor(i, scale, params, batch) or health
            progress.update(task, advance=1, status=f"loss {value:.3f}")
    return state[0], statistics.median(times_ms), health


def load_digits():
    """The training batches in the order of use, and the test set."""
    digits = datasets.load_digits()
    images = (digits.images[..., None] / 8 - 1).astype(np.float32)
    train_x, test_x, train_y, test_y = model_selection.train_test_split(
        images, digits.target, test_size=0.25, stratify=digits.target, random_state=0
    )
    rng = np.random.default_rng(SEED.value)
    order = np.concatenate([rng.permutation(len(train_x)) for _ in range(EPOCHS.value)])
    order = order[: len(order) - len(order) % BATCH_SIZE].reshape(-1, BATCH_SIZE)
    return jax.device_put([(train_x[rows], train_y[rows]) for rows in order]), (test_x, test_y)


def main(_):
    logging.set_verbosity(logging.WARNING)
    batches, (test_images, test_labels) = load_digits()
    params = jax.jit(Network().init)(jax.random.key(SEED.value), test_images[:1])
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 2e-3, len(batches) // 10, len(batches)))
    opt_state = optimizer.init(params)

    print("Does float16 leave the loss and its gradients right?\n")
    print(precision.verify(loss, params, batches[0]))
    print(f"\nThe algorithm of each convolution on this {jax.devices()[0].device_kind}:\n")
    print(jconv.explain(jax.grad(precision.autocast(loss)), params, batches[0]), end="\n\n")

    runs = {
        "float32": (float32_step(optimizer), (params, opt_state), Network().apply, None),
        "autocast": (
            autocast_step(optimizer),
            (params, opt_state, precision.LossScale()),
            precision.autocast(Network().apply),
            precision.Monitor(loss),
        ),
    }
    lines = []
    for name, (step, state, predict, monitor) in runs.items():
        trained, step_ms, health = train(name, step, state, batches, monitor)
        if health:
            print(f"\nHow far is float16 from overflowing?\n\n{health}")
        accuracy = np.mean(jax.jit(predict)(trained, test_images).argmax(-1) == test_labels)
        lines.append(f"{name:<9} test accuracy {accuracy:.1%}   step time {step_ms:.2f} ms")
    if jax.default_backend() == "cpu":
        print("\nA CPU has no fast float16: any gain here is from the convolution algorithms alone.")
    print("", *lines, sep="\n")


if __name__ == "__main__":
    app.run(main)
