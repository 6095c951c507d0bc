"""Keeps what is slow to derive on disk, beside JAX's compilation cache and only while that is on.

JAX looks its cache up after lowering, so that saves neither the search for a kernel's tiling nor its lowering. An entry
is keyed by the versions of JAX and by all of jconv's source, so no other release reads it, and it needs no format.
"""

import contextlib
import dataclasses
import functools
import gzip
import hashlib
import json
import os
import pathlib
import uuid
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jaxlib
from absl import logging

from jconv import errors

T = TypeVar("T")

_SUFFIX = ".json.gz"


def folder() -> pathlib.Path | None:
    """None while JAX's cache is off, or is not on a file system."""
    cache = jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir
    return pathlib.Path(cache, "jconv") if cache and "://" not in str(cache) else None


def remembered(key: Any, derive: Callable[[], Any]) -> Any:
    """`derive()`, which JSON can hold. It may depend only on `key`: dataclasses, lists, and what `str` tells apart."""
    if (directory := folder()) is None:
        return derive()
    name = _name(key)
    path = directory / f"{name}{_SUFFIX}"
    if entry := _read(path, name):
        return entry[0]
    value = derive()
    # Another process may have been quicker. A kernel's text need not be the same in both, and the next start reads one.
    if entry := _read(path, name):
        return entry[0]
    try:
        write_whole(path, gzip.compress(json.dumps({name: value}).encode(), compresslevel=1))
    except OSError as error:
        warn_once(f"Cannot keep lowered kernels in {directory} ({error.strerror}), so the next start will be slower.")
    return value


def has(key: Any) -> bool:
    return (directory := folder()) is not None and os.path.exists(directory / f"{_name(key)}{_SUFFIX}")


def tilings(build: Callable[..., T]) -> Callable[[Callable[..., list[T]]], Callable[..., list[T]]]:
    """Remembers what a search finds, here and on disk: dataclasses, each of which `build` makes from its fields."""

    def decorate(search: Callable[..., list[Any]]) -> Callable[..., list[T]]:
        @functools.wraps(search)
        def remembering(*args: Any) -> list[T]:
            if folder() is None:
                return search(*args)
            key = [search.__module__, search.__name__, args]
            found = remembered(key, lambda: list(map(dataclasses.asdict, search(*args))))
            return [build(**{n: tuple(v) if isinstance(v, list) else v for n, v in each.items()}) for each in found]

        return functools.cache(remembering)

    return decorate


def _name(key: Any) -> str:
    spelled = lambda part: dataclasses.asdict(part) if dataclasses.is_dataclass(part) else str(part)  # type: ignore[arg-type]
    whole = json.dumps([versions(), jax.config.jax_enable_x64, key], default=spelled)
    return hashlib.sha256(whole.encode()).hexdigest()


def _read(path: pathlib.Path, name: str) -> list[Any]:
    """The entry, or nothing."""
    try:
        return [json.loads(gzip.decompress(path.read_bytes()))[name]]  # gzip has a checksum.
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError) as error:
        warn_once(f"Replacing the damaged file {path} ({errors.gist(error)}).")
    return []


def write_whole(path: pathlib.Path, content: bytes) -> None:
    """Replaces a file in one step, so readers need no lock, and a writer that is killed damages nothing."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@functools.cache
def warn_once(message: str) -> None:
    logging.warning("%s", message)


@functools.cache
def versions() -> tuple[str, ...]:
    source = b"".join(path.read_bytes() for path in sorted(pathlib.Path(__file__).parent.rglob("*.py")))
    return jax.__version__, jaxlib.__version__, hashlib.sha256(source).hexdigest()
