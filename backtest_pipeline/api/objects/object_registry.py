"""The registry of Python objects that a study refers to."""

import pickle
from collections import UserDict
from typing import Any

from backtest_pipeline.runtime.workers.serialization import serialize_work


class ObjectRegistry(UserDict[str, Any]):
    """Objects by reference. After pickling, each is deserialized on first access, in a fork.

    So, like a user's module, it never runs in the process that starts the workers.
    """

    def __getitem__(self, reference: str) -> Any:
        if isinstance(value := self.data[reference], _SerializedObject):
            self.data[reference] = pickle.loads(value)
        return self.data[reference]

    def __reduce__(self) -> tuple[type, tuple]:
        serialized = {
            reference: value
            if isinstance(value, _SerializedObject)
            else _SerializedObject(serialize_work(value).data)
            for reference, value in self.data.items()
        }
        return ObjectRegistry, (serialized,)


class _SerializedObject(bytes):
    pass
