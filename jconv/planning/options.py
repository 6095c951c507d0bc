"""Settings that steer the choice of algorithm."""

import contextlib
import dataclasses
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jconv import algorithms
from jconv.errors import check_name, dtype_or_none
from jconv.planning import targets
from jconv.spec import PASSES
from jconv.work import Work

AlgorithmLike = str | Mapping[str, str | None] | None

TUNING_MODES = ("heuristic", "cached", "profile", "exhaustive")


@dataclasses.dataclass(frozen=True, repr=False)
class Options:
    """The settings of `options`, as a convolution captures them when it is traced."""

    tuning: str = "cached"
    algorithm: tuple[str | None, ...] = (None, None, None)  # In the order of PASSES.
    deterministic: bool = False
    workspace_limit: int | None = None
    accumulate: str = "float32"
    cache_dir: str | None = None
    interpret: bool = False
    approximate: bool = False
    target: str | None = None

    def named_for(self, work: Work) -> list[str]:
        """The algorithms that were named for any of its passes. One for another kind of work leaves it free."""
        named = (self.algorithm[PASSES.index(pass_name)] for pass_name in work.passes)
        return [name for name in named if name and name in algorithms.names_for(work)]

    def forcing(self, algorithm: AlgorithmLike) -> "Options":
        """These options under a call's `algorithm=`, which overrides them for the passes that it names."""
        named = _per_pass(algorithm, algorithms.NAMES)
        return dataclasses.replace(self, algorithm=tuple(new or old for new, old in zip(named, self.algorithm)))

    def __repr__(self) -> str:
        changed = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return f"Options({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in changed)})"


_context = jax.make_user_context(Options())
_INHERIT: Any = type("Inherit", (), {"__repr__": lambda self: "<inherited>"})()


def current() -> Options:
    return _context.value


def applied(chosen: Options) -> contextlib.AbstractContextManager[None]:
    """Brings back options that were current once."""
    return _context(chosen)


@contextlib.contextmanager
def options(
    *,
    tuning: str = _INHERIT,
    algorithm: AlgorithmLike = _INHERIT,
    deterministic: bool = _INHERIT,
    workspace_limit: int | None = _INHERIT,
    accumulate: DTypeLike = _INHERIT,
    cache_dir: str | os.PathLike[str] | None = _INHERIT,
    interpret: bool = _INHERIT,
    approximate: bool = _INHERIT,
    target: str | None = _INHERIT,
) -> Iterator[None]:
    """Sets how the convolutions traced in this block, and their derivatives, are computed.

    Options belong to the thread and are part of `jit`'s cache key. A nested block inherits what it does not set.

    Args:
      tuning: "heuristic" never touches the disk. "cached", the default, uses what `tune` measured, and else the
        heuristic. "profile" measures the promising candidates of a convolution that the cache lacks, as it is
        compiled, and "exhaustive" all of them.
      algorithm: a name, or a dict from "forward", "input_grad" and "filter_grad" to names. None lets jconv choose.
        "pallas_norm" is for norms, and leaves convolutions to jconv.
      deterministic: promise bit-equal reruns.
      workspace_limit: the most scratch memory that one pass may take, in bytes.
      accumulate: float32, or a half dtype to let kernels sum operands of that dtype in it, faster and less exactly.
      cache_dir: where measurements are kept; by default `JCONV_CACHE_DIR`, or else the user's cache folder.
      interpret: run the GPU kernels in Pallas's interpreter, to test them without a GPU.
      approximate: let the heuristic and the tuner pick algorithms, like "fft", whose error is not local: exact zeros,
        signs and causality then hold only to within rounding of the largest values.
      target: the NVIDIA card to plan, explain and export for, which need not be present: "sm_75", "sm_80", "sm_86",
        "sm_89", "sm_90", "sm_100" or "sm_120". "portable" uses none of jconv's kernels, and so suits any. None is the
        card that the program is placed on. A program that is run never gets the kernels of another card.

    Examples:
      >>> with jconv.options(algorithm="xla"):
      ...     jconv.conv(jnp.ones((1, 4, 1)), jnp.ones((3, 1, 1))).shape
      (1, 2, 1)
    """
    given = dict(
        tuning=tuning,
        algorithm=algorithm,
        deterministic=deterministic,
        workspace_limit=workspace_limit,
        accumulate=accumulate,
        cache_dir=cache_dir,
        interpret=interpret,
        approximate=approximate,
        target=target,
    )
    changes = {name: _normalise(name, value) for name, value in given.items() if value is not _INHERIT}
    if isinstance(algorithm, Mapping):
        changes["algorithm"] = tuple(map(algorithm.get, PASSES, current().algorithm))
    with _context(dataclasses.replace(current(), **changes)):
        yield


def _normalise(name: str, value: Any) -> Any:
    match name:
        case "tuning":
            check_name(name, value, TUNING_MODES)
        case "target" if value is not None:
            check_name(name, value, targets.NAMES, targets.SYNONYMS)
        case "algorithm":
            return _per_pass(value, algorithms.NAMES + algorithms.NORM_NAMES)
        case "deterministic" | "interpret" | "approximate":
            if not isinstance(value, bool | np.bool_):
                raise TypeError(f"{name} must be True or False, but is {value!r}")
            return bool(value)
        case "workspace_limit" if value is not None:
            if isinstance(value, float) and value.is_integer():  # As in 1e9.
                value = int(value)
            if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
                raise ValueError(f"workspace_limit must be a whole number of bytes, or None, but is {value!r}")
            return operator.index(value)
        case "accumulate":
            if (dtype := dtype_or_none(value)) is not None:
                value = dtype.name
            check_name(name, value, ("float32", "float16", "bfloat16"))
        case "cache_dir" if value is not None:
            if not isinstance(value, str | os.PathLike):
                raise TypeError(f"cache_dir must be a path, or None, but is {value!r}")
            return os.path.abspath(os.path.expanduser(value))
    return value


def _per_pass(algorithm: AlgorithmLike, names: Sequence[str]) -> tuple[str | None, ...]:
    by_pass = algorithm if isinstance(algorithm, Mapping) else dict.fromkeys(PASSES, algorithm)
    for key, name in by_pass.items():
        check_name("a key of algorithm", key, PASSES)
        if name is not None:
            check_name("algorithm", name, dict.fromkeys(names))
    return tuple(by_pass.get(pass_name) for pass_name in PASSES)
