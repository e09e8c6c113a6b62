"""Messages from process 0 to all.

A device array travels as a number, by which each host finds its own shards. A user's function travels as a number or a
name, by which each host finds its own copy.
"""

import io
import itertools
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow
from jax.experimental import multihost_utils

from hintrl.support import buckets, plugins

SMALLEST_FRAME = 4096
CODEC = "lz4"  # a batch is mostly padding and runs of one value, and the devices wait while it is compressed


class FunctionName(NamedTuple):
    reference: str  # by which a host can import it, if it was not passed there
    passed_as: tuple[int, int] | None  # the command's number, and its own among that command's functions


# These outlive a command, since a state that one command made is given to later ones.
_commands = itertools.count()
_passed: dict[FunctionName, Callable[..., Any]] = {}
_passed_as: dict[int, FunctionName] = {}  # by id()


class Channel:
    def __init__(self) -> None:
        self.signal_number = 0  # a signal that any host has had
        self._numbering = itertools.count()
        self._numbers: dict[int, int] = {}  # on process 0, by id()
        self._dropped: deque[int] = deque()  # there, and not yet on the others
        self._arrays: dict[int, jax.Array] = {}  # on the others

    def send(self, message: Any) -> None:
        self._exchange(self.encode(message))

    def receive(self) -> Any:
        return self.decode(self._exchange(b""))

    def encode(self, message: Any) -> bytes:
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        sink = pyarrow.BufferOutputStream()
        with pyarrow.CompressedOutputStream(sink, CODEC) as stream:
            pickler = pickle.Pickler(stream, protocol=5)  # it writes arrays to the stream without a copy
            pickler.persistent_id = self._name  # type: ignore[method-assign, assignment]
            pickler.dump((message, dropped))
        return sink.getvalue().to_pybytes()

    def decode(self, data: bytes) -> Any:
        pickled = pyarrow.CompressedInputStream(pyarrow.BufferReader(data), CODEC).read()
        unpickler = pickle.Unpickler(io.BytesIO(pickled))
        unpickler.persistent_load = self._find  # type: ignore[method-assign, assignment]
        message, dropped = unpickler.load()
        for number in dropped:
            del self._arrays[number]
        return message

    def register_arguments(self, arguments: Any) -> None:
        """Numbers a command's arrays and functions.

        Every host calls a command with its own shards of the same arrays, and its own copy of each function.
        """
        leaves = jax.tree.leaves(arguments)
        self.register([leaf for leaf in leaves if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable])
        command = next(_commands)
        # By their order, since two lambdas, or two closures of one factory, have one name.
        for number, function in enumerate(_functions_in(arguments)):
            name = FunctionName(str(plugins.as_reference(function)), (command, number))
            _passed[name] = function
            _passed_as[id(function)] = name

    def register(self, result: Any) -> None:
        """Every host numbers the arrays of a command's result alike."""
        for array in jax.tree.leaves(result):
            if not isinstance(array, jax.Array):
                continue
            number = next(self._numbering)
            if jax.process_index():
                self._arrays[number] = array
            else:
                self._numbers[id(array)] = number
                weakref.finalize(array, self._drop, id(array), number)

    def _drop(self, identity: int, number: int) -> None:
        self._numbers.pop(identity, None)
        self._dropped.append(number)

    def _name(self, value: Any) -> int | FunctionName | None:
        if isinstance(value, jax.Array):
            return self._numbers.get(id(value))
        reference = plugins.reference_of(value) if callable(value) else None
        if reference is None:
            return None
        return _passed_as.get(id(value), FunctionName(reference, None))

    def _find(self, name: int | FunctionName) -> Any:
        if isinstance(name, int):
            return self._arrays[name]
        return _passed.get(name) or plugins.load_function(name.reference, "A function of the config")

    def _exchange(self, data: bytes) -> bytes:
        """Process 0's data. Frames have a few sizes, because each costs a compilation."""
        headers = multihost_utils.process_allgather(np.array([len(data), self.signal_number], np.int32))
        size = int(headers[0, 0])
        self.signal_number = self.signal_number or int(headers[:, 1].max())
        frame = data.ljust(max(buckets.next_power_of_two(size), SMALLEST_FRAME), b"\0")
        return multihost_utils.broadcast_one_to_all(np.frombuffer(frame, np.int32)).tobytes()[:size]


def _functions_in(arguments: Any) -> Iterator[Callable[..., Any]]:
    """The functions among a command's arguments, also those in a loaded config."""
    for leaf in jax.tree.leaves(arguments):
        if isinstance(leaf, plugins.Passed):
            yield leaf.function
        elif callable(leaf):
            yield leaf
        elif hasattr(leaf, "to_dict"):
            yield from _functions_in(leaf.to_dict())
