"""A pair of pipes between a worker and a model's own interpreter."""

import pickle
from typing import Any, BinaryIO

from backtest_pipeline.runtime.portable.serialization import serialize_message

_HEADER_BYTES = 8


class MessageChannel:
    def __init__(self, read_descriptor: int, write_descriptor: int) -> None:
        self._reader: BinaryIO = open(read_descriptor, "rb")  # noqa: SIM115
        self._writer: BinaryIO = open(write_descriptor, "wb")  # noqa: SIM115

    def send_bytes(self, payload: bytes) -> None:
        self._writer.write(len(payload).to_bytes(_HEADER_BYTES, "big"))
        self._writer.write(payload)
        self._writer.flush()

    def receive_bytes(self) -> bytes:
        """Raises `EOFError` if the other process has exited."""
        return self._read_exactly(int.from_bytes(self._read_exactly(_HEADER_BYTES), "big"))

    def send_message(self, message: Any) -> None:
        self.send_bytes(serialize_message(message))

    def receive_message(self) -> Any:
        return pickle.loads(self.receive_bytes())

    def _read_exactly(self, byte_count: int) -> bytes:
        if len(data := self._reader.read(byte_count)) < byte_count:
            raise EOFError
        return data
