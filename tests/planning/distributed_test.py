"""Two processes, joined by `jax.distributed` on loopback, train as one process does."""

import hashlib
import json
import socket
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jconv
import precision
from jconv.planning.tuning import stopwatch
from tests import cases
from tests.planning import fakes, processes

STEPS, BAD_STEP = 4, 1
SHAPES = {"depthwise": (3, 1, 4), "dense": (3, 4, 2)}


def loss(params, x):
    layer = lambda x, w: lax.conv_general_dilated(
        x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), x.shape[-1] // w.shape[1]
    )
    return (layer(jnp.tanh(layer(x, params["depthwise"])), params["dense"]) ** 2).mean()


def step(params, scale, x):
    _, grads, scale = precision.value_and_grad(precision.autocast(loss))(scale, params, x)
    return scale.select(jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), params), scale


def start():
    return {name: cases.random(shape) / 2 for name, shape in SHAPES.items()}


def batch(number):
    x = cases.random((8, 6, 4), seed=number)
    if number == BAD_STEP:
        x[-1, 0, 0] = np.nan  # Only the second process holds this image.
    return x


def favouring(algorithm):
    clock = lambda run, calls, kept: 10.0 if run.args[0].name == algorithm else 100.0
    return mock.patch.object(stopwatch, "for_platform", lambda platform: clock)


def work(folder):
    """The clocks of the two processes favour different algorithms, and each has a cache of its own."""
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    spread = lambda spec, a: jax.make_array_from_callback(a.shape, NamedSharding(mesh, spec), lambda part: a[part])
    params, scale = jax.tree.map(lambda a: spread(P(), np.asarray(a)), (start(), precision.LossScale(2.0**10)))
    x, jitted, report = spread(P("data"), batch(0)), jax.jit(step), {"choices": [], "programs": [], "finite": []}

    def record():
        report["choices"].append(sorted({row.algorithm for row in jconv.explain(step, params, scale, x)}))
        report["programs"].append(hashlib.sha1(jitted.lower(params, scale, x).as_text().encode()).hexdigest())

    with jax.set_mesh(mesh), jconv.options(cache_dir=folder), favouring(["matmul", "xla"][jax.process_index()]):
        with jconv.options(tuning="profile"):
            record()
        with jconv.options(tuning="exhaustive"):
            jconv.tune(step, params, scale, x)
        record()
        report["gathers"] = "all-gather" in jitted.lower(params, scale, x).compile().as_text()
        for number in range(STEPS):
            params, scale = jitted(params, scale, spread(P("data"), batch(number)))
            report["finite"].append(bool(scale.finite))
    report.update(scale=float(scale.value), params={name: np.asarray(a).tolist() for name, a in params.items()})
    jax.distributed.shutdown()
    print(json.dumps(report))


# The processes must be joined before an import starts the back end.
WORKER = """
import sys, jax, tests
address, index, folder = sys.argv[1:]
jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
from tests.planning import distributed_test
distributed_test.work(folder)
"""


class DistributedTest(fakes.CacheTestCase):
    def test_two_processes_choose_alike_skip_together_and_train_as_one(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = "{}:{}".format(*free.getsockname())
        commands = [["-c", WORKER, address, index, self.folder / str(index)] for index in range(2)]
        first, second = processes.run_together(*commands, JAX_PLATFORMS="cpu")
        self.assertEqual(first, second)
        self.assertEqual(first["choices"], [["shifts", "xla"], ["matmul"]])
        self.assertNotEqual(*first["programs"])
        self.assertFalse(first["gathers"])
        self.assertEqual((first["finite"], first["scale"]), ([number != BAD_STEP for number in range(STEPS)], 2.0**9))

        want, grad = start(), jax.jit(jax.grad(loss))
        with jax.default_matmul_precision("highest"):
            for number in sorted(set(range(STEPS)) - {BAD_STEP}):
                want = jax.tree.map(lambda p, g: p - 0.1 * g, want, grad(want, batch(number)))
        for name, before in start().items():
            self.assert_close(np.float32(first["params"][name]) - before, want[name] - before, name, rtol=2e-3)


if __name__ == "__main__":
    absltest.main()
