"""Messages from process 0 to all. A device array travels as a number, by which each host finds its own shards."""

import io
import itertools
import pickle
import weakref
import zlib
from collections import deque
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from hintrl.support import ladder, plugins

SMALLEST_FRAME = 4096


class Channel:
    def __init__(self) -> None:
        self.signal_number = 0  # a signal that any host has had
        self._numbering = itertools.count()
        self._numbers: dict[int, int] = {}  # on process 0, by id()
        self._dropped: deque[int] = deque()  # there, and not yet on the others
        self._arrays: dict[int, jax.Array] = {}  # on the others

    def send(self, message: Any) -> None:
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        stream = io.BytesIO()
        pickler = pickle.Pickler(stream)
        pickler.persistent_id = self._name  # type: ignore[method-assign, assignment]
        pickler.dump((message, dropped))
        self._exchange(zlib.compress(stream.getvalue(), 1))  # a batch is mostly padding

    def receive(self) -> Any:
        unpickler = pickle.Unpickler(io.BytesIO(zlib.decompress(self._exchange(b""))))
        unpickler.persistent_load = self._find  # type: ignore[method-assign, assignment]
        message, dropped = unpickler.load()
        for number in dropped:
            del self._arrays[number]
        return message

    def register_arguments(self, arguments: Any) -> None:
        """Every host calls a command with its own shards of the same arrays, and its own copy of each function."""
        leaves = jax.tree.leaves(arguments)
        self.register([leaf for leaf in leaves if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable])
        for leaf in leaves:
            plugins.as_reference(leaf)

    def register(self, result: Any) -> None:
        """Every host numbers the arrays of a command's result alike."""
        for array in (leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)):
            number = next(self._numbering)
            if jax.process_index():
                self._arrays[number] = array
            else:
                self._numbers[id(array)] = number
                weakref.finalize(array, self._drop, id(array), number)

    def _drop(self, identity: int, number: int) -> None:
        self._numbers.pop(identity, None)
        self._dropped.append(number)

    def _name(self, value: Any) -> int | str | None:
        if isinstance(value, jax.Array):
            return self._numbers.get(id(value))
        return plugins.reference_of(value) if callable(value) else None

    def _find(self, name: int | str) -> Any:
        return self._arrays[name] if isinstance(name, int) else plugins.load_function(name, "A function of the config")

    def _exchange(self, data: bytes) -> bytes:
        """Frames have a few sizes, because each costs a compilation."""
        headers = multihost_utils.process_allgather(np.array([len(data), self.signal_number], np.int32))
        size, self.signal_number = int(headers[0, 0]), self.signal_number or int(headers[:, 1].max())
        frame = data.ljust(max(ladder.next_power_of_two(size), SMALLEST_FRAME), b"\0")
        return multihost_utils.broadcast_one_to_all(np.frombuffer(frame, np.int32)).tobytes()[:size]
