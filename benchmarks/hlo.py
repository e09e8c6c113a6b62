"""Reads a compiled program's text: which instructions it runs, how often, and the bytes and FLOPs of each."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

COLLECTIVES = "all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute"
_CONTROL = {"while": "body", "call": "to_apply", "conditional": "branch_computations"}
_NO_WORK = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "partition-id"}
_PARTIAL_READS = {"gather", "slice", "dynamic-slice"}
_NEW_PART = {"dynamic-update-slice": 1, "scatter": 2}  # which operand it is
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%\S+) = (.+?) ([a-z-]+)\(([^)]*)\)(.*)")
_NAME = re.compile(r"%[\w.-]+")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> float:
        return self.size * int(re.sub(r"\D", "", self.dtype) or 8) / 8


@dataclass(frozen=True, eq=False, repr=False)  # its operands lead to the whole program
class Instruction:
    name: str
    results: list[Array]
    opcode: str
    operands: list["Instruction"]
    attributes: str

    @property
    def bytes(self) -> float:
        """The bytes of its results, without a library's workspace."""
        return sum(array.bytes for array in self.results if array.dtype not in ("s8", "u8"))

    @property
    def is_collective(self) -> bool:
        return self.opcode.removesuffix("-start") in COLLECTIVES

    def called(self, attribute: str) -> list[str]:
        found = re.search(rf"\b{attribute}=(\{{.*?\}}|\S+)", self.attributes)
        return _NAME.findall(found[1]) if found else []


class Program:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        by_name: dict[str, Instruction] = {}
        for line in text.splitlines():
            if line.startswith(("%", "ENTRY")):
                instructions = self.computations.setdefault(line.split()[0], [])
            elif parts := _INSTRUCTION.fullmatch(line):
                name, results, opcode, operands, attributes = parts.groups()
                inputs = [by_name[operand] for operand in _NAME.findall(operands)]
                by_name[name] = Instruction(name, _arrays_in(results), opcode, inputs, attributes)
                instructions.append(by_name[name])

    def runs(self, unknown_trips: float = 1, computation: str = "ENTRY") -> Iterator[tuple[Instruction, float]]:
        """Each instruction that does work, and how often. `unknown_trips` is for a loop of unknown length."""
        for instruction in self.computations[computation]:
            if instruction.opcode in _CONTROL:
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
                trips = int(known[1]) if known else unknown_trips if instruction.opcode == "while" else 1
                for inner in instruction.called(_CONTROL[instruction.opcode]):
                    yield from ((one, trips * times) for one, times in self.runs(unknown_trips, inner))
            elif instruction.opcode.endswith("-start") and instruction.called("calls"):
                yield from self.runs(unknown_trips, *instruction.called("calls"))
            elif instruction.opcode not in _NO_WORK and not instruction.opcode.endswith("-done"):
                yield instruction, 1

    def is_in_place(self, kernel: Instruction) -> bool:
        """Whether it writes a part of an array that is there. XLA would show a copy before it as another kernel."""
        return any(one.opcode in _NEW_PART for one in self._body_of(kernel))

    def bytes_moved(self, kernel: Instruction) -> float:
        """What it reads and writes. A slice reads only its part, and an update in place writes only its own."""
        if kernel.opcode != "fusion":
            return kernel.bytes + sum(operand.bytes for operand in kernel.operands)
        body = self._body_of(kernel)
        shares = _shares_read(body)
        read = sum(shares[one.name] * one.bytes for one in body if one.opcode == "parameter")
        updates = [one for one in body if one.opcode in _NEW_PART]
        untouched = sum(one.bytes * (1 - _share_written(one)) for one in updates)
        return read + max(kernel.bytes - untouched, 0)

    def flops(self, kernel: Instruction) -> float:
        """The FLOPs of its matmuls."""
        return sum(map(_matmul_flops, self._body_of(kernel)))

    def _body_of(self, kernel: Instruction) -> list[Instruction]:
        return self.computations[kernel.called("calls")[0]] if kernel.opcode == "fusion" else [kernel]


def _arrays_in(text: str) -> list[Array]:
    found = re.findall(r"(\w+)\[([\d,]*)\]", text)
    return [Array(dtype, tuple(map(int, re.findall(r"\d+", shape)))) for dtype, shape in found]


def _share_written(update: Instruction) -> float:
    return min(update.operands[_NEW_PART[update.opcode]].results[0].size / update.results[0].size, 1)


def _shares_read(body: list[Instruction]) -> dict[str, float]:
    """How much of each of a fusion's arrays its result needs."""
    shares = defaultdict(float, {body[-1].name: 1.0})
    for reader in reversed(body):
        for place, operand in enumerate(reader.operands):
            share = shares[reader.name]
            if reader.opcode == "broadcast":
                share = 1.0
            elif place == 0 and reader.opcode in _NEW_PART:
                share = 0.0
            elif place == 0 and reader.opcode in _PARTIAL_READS:
                share *= reader.results[0].size / operand.results[0].size
            shares[operand.name] = min(shares[operand.name] + share, 1)
    return shares


def _matmul_flops(instruction: Instruction) -> float:
    """Those of a grouped kernel are for every tile that it has room for, of which it skips the unused."""
    if re.search(r'\bname = "grouped_(times|outer)"', instruction.attributes):
        left, right = (operand.results[0] for operand in instruction.operands[1:])
        return 2 * left.size * (instruction.results[0] if len(right.shape) == 3 else right).shape[1]
    contracted = re.search(r"lhs_contracting_dim\w*\W+([\d,\"]+)", instruction.attributes)
    if not contracted:
        return 0
    left = instruction.operands[0].results[0]
    inner = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", contracted[1]))
    return 2 * inner * instruction.results[0].size
