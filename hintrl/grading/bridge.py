"""Lets tests call a program that runs in another process. It runs in the sandbox, on the standard library alone.

Arguments go to the program as pickles. What comes back is JSON, from which the tests' process builds plain values, so
the program has no say in how they compare. Any other object stays with the program, and the tests get a `Handle`.
"""

import collections
import importlib
import io
import json
import operator
import os
import pickle
import sys
import types
from collections.abc import Callable
from typing import IO, Any, NoReturn

MODULE = "solution"  # the name under which each process holds its own code
# These are built again from the arguments that pickle would give them.
_BY_ARGUMENTS = {
    *("decimal.Decimal", "fractions.Fraction", "collections.Counter", "builtins.range", "array.array"),
    *("datetime.date", "datetime.time", "datetime.datetime", "datetime.timedelta", "datetime.timezone"),
}
_SEQUENCES: tuple[Any, ...] = (list, tuple, set, frozenset, collections.deque)
_MAPPINGS: tuple[Any, ...] = (collections.OrderedDict, collections.defaultdict, dict)
_KEYS: Any = type({}.keys())
_BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: lambda *items, kind=kind: kind(items) for kind in _SEQUENCES},
    "dict": lambda *pairs: dict(pairs),
    "OrderedDict": lambda *pairs: collections.OrderedDict(pairs),
    "defaultdict": lambda *pairs: collections.defaultdict(None, pairs),
    "keys": lambda *keys: dict.fromkeys(keys).keys(),
    "namedtuple": lambda name, fields, *items: collections.namedtuple(name, fields, rename=True)(*items),
    "int": lambda digits: int(digits, 16),
    "itself": lambda value: value,
    "complex": complex,
    "bytes": bytes.fromhex,
    "bytearray": bytearray.fromhex,
    "ndarray": lambda items, dtype: importlib.import_module("numpy").array(items, dtype),
}
_READS = {"len": len, "bool": bool, "iter": iter, "next": next, "str": str, "repr": repr, "hash": hash, "float": float}
_CHANGES: dict[str, Any] = {
    "getattr": getattr,
    "setattr": setattr,
    "instancecheck": lambda kind, x: isinstance(x, kind),
}
_WITH_ANY = ("getitem", "setitem", "delitem", "mul", "neg")
# With a plain value on the other side, these would let the program choose how its result compares.
_WITH_HANDLE = ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "truediv", "matmul", "and", "or")


class Program:
    """The program, as the tests' process sees it.

    `given` are the names that both processes define. `cannot_cross` is called if the tests hand over something that
    only their own process can use, such as a function of theirs.
    """

    def __init__(
        self, replies: IO[bytes], requests: IO[bytes], given: set[str], cannot_cross: Callable[[], NoReturn]
    ) -> None:
        self._cannot_cross = cannot_cross
        self._replies = replies
        self._requests = requests
        self._given = given
        self._known: dict[int, Any] = {}

    def ask(self, operation: str, *arguments: Any) -> Any:
        """What the operation gives in the program's process. Arguments that it changes there are changed here too."""
        try:
            request = _dumps((operation, arguments), self._number_of)
        except (pickle.PicklingError, TypeError, AttributeError):
            self._cannot_cross()
        try:
            pickle.dump(request, self._requests)
            self._requests.flush()
            kind, value, changes = json.loads(self._replies.readline())
        except (OSError, ValueError):  # the program has ended, and has said why. No test may catch that
            os._exit(1)
        for place, changed in changes:
            _update(arguments[place], self._decoded(changed))
        if kind == "argument":
            return arguments[value]
        if kind == "raised":
            error_class, error_arguments = self._decoded(value)
            raised = error_class.__new__(error_class)
            raised.args = error_arguments
            raise raised
        return self._decoded(value)

    def _number_of(self, value: Any) -> int | None:
        if type(value) is Handle:
            return value._number
        is_own = type(value) in (types.FunctionType, type) and value.__module__ == MODULE
        if is_own and value.__qualname__ not in self._given:
            self._cannot_cross()
        return None

    def _decoded(self, written: Any) -> Any:
        if not isinstance(written, list):
            return written
        kind, *parts = written
        arguments = [self._decoded(part) for part in parts]
        if kind in _BY_ARGUMENTS:
            module, name = kind.split(".")
            return getattr(importlib.import_module(module), name)(*arguments)
        if kind not in ("handle", "error class"):
            return _BUILDERS[kind](*arguments)
        number, module, name, *bases = arguments
        if number not in self._known:
            namesake = getattr(sys.modules.get(module), name, None)
            self._known[number] = self._stand_in(kind, number, namesake, name, bases)
        return self._known[number]

    def _stand_in(self, kind: str, number: int, namesake: Any, name: str, bases: list[type]) -> Any:
        """What stands for an object or a class of errors. `namesake` is what its class's name means here."""
        own_class = namesake if issubclass(type(namesake), type) else Handle
        if kind == "handle":
            return Handle(self, number, own_class)
        return own_class if issubclass(own_class, Exception) else type(name, tuple(bases) or (Exception,), {})


class Handle:
    """An object of the program's. The tests can use it, and it equals none of their own values."""

    _program: Program
    _number: int
    _class: type

    def __init__(self, program: Program, number: int, its_class: type) -> None:
        vars(self).update(_program=program, _number=number, _class=its_class)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return self._class

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # NumPy would take it for an array
            raise AttributeError(name)
        return self._program.ask("getattr", self, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._program.ask("call", self, tuple(keywords), *arguments, *keywords.values())


def _forward(operation: str) -> None:
    def method(self: Handle, *arguments: Any) -> Any:
        if operation in _WITH_HANDLE and type(arguments[0]) is not Handle:
            return NotImplemented
        return self._program.ask(operation, self, *arguments)

    setattr(Handle, f"__{operation}__", method)


for _operation in (*_READS, "setattr", "instancecheck", *_WITH_ANY, *_WITH_HANDLE):
    _forward(_operation)


def _update(argument: Any, changed: Any) -> None:
    if isinstance(argument, list | bytearray) or type(argument).__name__ == "ndarray":
        argument[:] = changed
    elif isinstance(argument, dict | set | collections.deque):
        argument.clear()
        fill = argument.extend if isinstance(argument, collections.deque) else argument.update
        fill(changed)
    elif hasattr(argument, "__dict__") and type(argument) is not Handle and not callable(argument):
        vars(argument).update({name: value for name, value in changed.items() if name in vars(argument)})


class Server:
    """The program's side, which holds the objects that do not cross."""

    def __init__(self, names: dict[str, Any]) -> None:
        self._names = names
        self._held: dict[int, Any] = {}

    def serve(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        while requests.peek(1):  # type: ignore[attr-defined]
            unpickler = _Unpickler(io.BytesIO(pickle.load(requests)))
            unpickler.held = self._held
            replies.write(json.dumps(self._reply(*unpickler.load())).encode() + b"\n")
            replies.flush()

    def _reply(self, operation: str, arguments: tuple[Any, ...]) -> list[Any]:
        own = [place for place, argument in enumerate(arguments) if id(argument) not in self._held]
        before = {place: self._state(arguments[place]) for place in own if operation == "call"}
        try:
            result = self._apply(operation, arguments)
            same = [place for place in before if arguments[place] is result]
            is_instance = operation == "call" and type(result) is arguments[0] and type(result).__module__ == MODULE
            if same:
                reply = ["argument", same[0]]
            else:
                reply = ["value", self._handle(result) if is_instance else self._encoded(result)]
        except Exception as error:
            reply = ["raised", self._encoded((type(error), error.args))]
        changed = [place for place, state in before.items() if self._state(arguments[place]) != state]
        contents = [getattr(arguments[place], "__dict__", None) or arguments[place] for place in changed]
        return [*reply, list(zip(changed, map(self._encoded, contents), strict=True))]

    def _apply(self, operation: str, arguments: tuple[Any, ...]) -> Any:
        if operation == "names":
            return {name: self._names[name] for name in arguments if name in self._names}
        if operation == "call":
            function, keywords, *values = arguments
            positional = len(values) - len(keywords)
            return function(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))
        return ({**_READS, **_CHANGES}.get(operation) or getattr(operator, f"__{operation}__"))(*arguments)

    def _state(self, value: Any) -> object:
        try:
            return _dumps(value, lambda part: id(part) if id(part) in self._held else None)
        except (pickle.PicklingError, TypeError, AttributeError):  # so the program has put something of its own in
            return object()

    def _encoded(self, value: Any) -> Any:
        """The value as JSON: a number or a text as it is, and anything else as a list of its kind and its parts."""
        kind = type(value)
        if value is None or kind in (bool, str, float) or (kind is int and value.bit_length() < 64):
            return value
        if id(value) in self._held:
            return self._handle(value)
        parts = _plain_parts(value)
        return [parts[0], *map(self._encoded, parts[1:])] if parts else self._handle(value)

    def _handle(self, value: Any) -> list[Any]:
        self._held[id(value)] = value
        if isinstance(value, type) and issubclass(value, Exception):
            base = next((base for base in value.__bases__ if issubclass(base, Exception)), None)
            bases = [self._handle(base)] if base else []
            return ["error class", id(value), value.__module__, value.__name__, *bases]
        return ["handle", id(value), type(value).__module__, type(value).__name__]


def _plain_parts(value: Any) -> list[Any]:
    """The kind of a plain value and what it is built from, or nothing for any other. A subclass counts as its base."""
    name = f"{type(value).__module__}.{type(value).__name__}"
    if name in _BY_ARGUMENTS:
        return [name, *value.__reduce_ex__(2)[1]]
    if name == "numpy.ndarray":
        return ["ndarray", value.tolist(), str(value.dtype)]
    if name.startswith("numpy.") and getattr(value, "shape", None) == ():
        return ["itself", value.item()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["namedtuple", type(value).__name__, value._fields, *value]
    if isinstance(value, int):
        return ["int", hex(value)]
    if isinstance(value, float | str):
        return ["itself", float.__float__(value) if isinstance(value, float) else str.__str__(value)]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, bytes | bytearray):
        return ["bytes" if isinstance(value, bytes) else "bytearray", value.hex()]
    if isinstance(value, _KEYS):
        return ["keys", *value]
    base = next((kind for kind in (*_SEQUENCES, *_MAPPINGS) if isinstance(value, kind)), None)
    return [base.__name__, *(value.items() if base in _MAPPINGS else value)] if base else []


class _Pickler(pickle.Pickler):
    number_of: Callable[[Any], int | None]

    def persistent_id(self, value: Any) -> int | None:
        return self.number_of(value)


class _Unpickler(pickle.Unpickler):
    held: dict[int, Any]

    def persistent_load(self, number: int) -> Any:
        return self.held[number]


def _dumps(value: Any, number_of: Callable[[Any], int | None]) -> bytes:
    """A pickle in which each object that has a number is only that."""
    written = io.BytesIO()
    pickler = _Pickler(written)
    pickler.number_of = number_of
    pickler.dump(value)
    return written.getvalue()
