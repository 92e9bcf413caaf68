"""Numba dispatchers and their shared on-disk cache."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching
from numba.core.registry import cpu_target

typeof = numba.typeof


def resolve_type(value: Any) -> Any:
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(value)


def _hash_kernel_sources() -> str:
    digest = hashlib.sha256(str(numba.config.BOUNDSCHECK).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source = path.read_bytes()
        if path.parent.name == "kernels" or b"kernels.jit" in source:
            digest.update(source)
    return digest.hexdigest()


_SOURCE_HASH = _hash_kernel_sources()


@cache
def _log_compilation() -> None:
    logging.getLogger("spann").warning("Compiling kernels for this CPU. Later runs use the cache.")


class _Locator(caching.InTreeCacheLocator):  # type: ignore[misc]
    def ensure_cache_path(self) -> None:
        """Require no writable directory. Numba's locators do, even to load from the cache."""


class _CacheImpl(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_Locator,)


class _CacheFiles:
    """A function's cache in several directories: read from any, saved in the first writable one."""

    def __init__(self, directories: list[str], filename: str) -> None:
        self._files = {
            directory: caching.IndexDataCacheFile(directory, filename, _SOURCE_HASH)
            for directory in directories
        }
        # Numba compares its version before it unpickles an index, and the source stamp only after.
        # An index of other sources may name a module that no longer exists.
        for file in self._files.values():
            file._version = numba.__version__, _SOURCE_HASH

    def load(self, key: object) -> Any:
        for file in self._files.values():
            with suppress(OSError):
                if (data := file.load(key)) is not None:
                    return data
        return None

    def save(self, key: object, data: object) -> None:
        for directory, file in self._files.items():
            with suppress(OSError):
                Path(directory).mkdir(parents=True, exist_ok=True)
                file.save(key, data)
                return


def _list_cache_directories(function: Callable[..., Any]) -> list[str]:
    """Return Numba's cache directories for `function`, in its order of preference."""
    source = function, function.__code__.co_filename
    directories = [caching.InTreeCacheLocator(*source).get_cache_path()]
    if numba.config.CACHE_DIR:
        directories.insert(0, caching.UserProvidedCacheLocator(*source).get_cache_path())
    # For a user with no home directory, this path starts with a literal "~".
    if Path(user_directory := caching.UserWideCacheLocator(*source).get_cache_path()).is_absolute():
        directories.append(user_directory)
    return directories


class _PackageCache(caching.FunctionCache):  # type: ignore[misc]
    """A cache keyed on all kernel sources. Numba's default misses edits to a callee's file."""

    _impl_class = _CacheImpl

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CacheFiles(_list_cache_directories(function), self._impl.filename_base)

    def load_overload(self, *arguments: Any) -> Any:
        if (overload := super().load_overload(*arguments)) is None:
            _log_compilation()
        return overload


def make_cached_dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **options)(function)
    dispatcher._cache = _PackageCache(function)
    return dispatcher
