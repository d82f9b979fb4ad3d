"""Serialize work for a spawned worker."""

import functools
import io
import marshal
import pickle
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import cloudpickle

from backtest_pipeline.errors import InputError, describe_error

_LRU_CACHE_TYPE: Any = type(functools.cache(len))


class Payload(NamedTuple):
    data: bytes
    package_modules: frozenset[str]  # this package's modules that unpickling `data` imports


class _Pickler(cloudpickle.Pickler):
    module_names: set[str]

    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops the name of a function's file or cell, which a traceback needs.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        # A cached function is pickled by name, which a worker cannot look up in a notebook.
        if isinstance(value, _LRU_CACHE_TYPE) and _is_local(value):
            return _create_lru_cache, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, type | FunctionType):
            self.module_names.add(str(value.__module__))
        return super().reducer_override(value)


def _is_local(function: Any) -> bool:
    return function.__module__ == "__main__" or "<" in function.__qualname__


def _create_lru_cache(function: FunctionType, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def serialize_work(work: object) -> Payload:
    """Raise `InputError` if `work` holds an object that cannot be pickled."""
    pickler = _Pickler(stream := io.BytesIO())
    pickler.module_names = set()
    try:
        pickler.dump(work)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"The forecaster cannot be sent to another process: {describe_error(error)}. "
            "Define it in a module, and open connections and locks inside it."
        ) from None
    names = (name for name in pickler.module_names if name.startswith("backtest_pipeline."))
    return Payload(stream.getvalue(), frozenset(names))
