"""A pass as the arrays that the model reads. Responses come first, end to end, then prompts, then padding."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hintrl.model.attention.interface import Span
from hintrl.model.recurrence.packed import Order, reading_order
from hintrl.records import Passage
from hintrl.training.packing import Bin, Pass, passages_of

NO_CELL = np.iinfo(np.int32).max
PromptOf = Callable[[Passage], tuple[int, ...]]


class Inputs(NamedTuple):
    tokens_BT: Any
    positions_BT: Any
    places: Any  # of the rows, in the form that the attention kernel takes
    order: Order


class Buffers(NamedTuple):
    """One micro-batch of gradient accumulation, which the code calls a pass: a buffer for each shard."""

    inputs: Inputs
    targets_BT: Any  # the token that follows each input
    cells_BT: Any  # where its score goes in the batch's table; NO_CELL outside the responses
    guide_inputs: Inputs | None = None  # the taught responses in the same places, with the guide's prompts
    temperatures_BT: Any = None  # only where a response has its own; 0 stands for the policy's


def lay_out(bins: Pass) -> Buffers:
    shape = len(bins), bins[0].size
    targets_BT = np.zeros(shape, np.int32)
    cells_BT = np.full(shape, NO_CELL, np.int32)
    temperatures_BT = np.zeros(shape, np.float32)
    for shard, shard_bin in enumerate(bins):
        for passage, span in _spans(shard_bin, _student_prompt):
            own = slice(span.own.start, span.own.stop)
            targets_BT[shard, own] = passage.response
            cells_BT[shard, own] = np.arange(passage.cell, passage.cell + len(passage.response))
            temperatures_BT[shard, own] = passage.temperature or 0
    is_taught = any(passage.guide_prompt for passage in passages_of(bins))
    return Buffers(
        inputs=_inputs(bins, _student_prompt),
        targets_BT=targets_BT,
        cells_BT=cells_BT,
        guide_inputs=_inputs(bins, _guide_prompt) if is_taught else None,
        temperatures_BT=temperatures_BT if temperatures_BT.any() else None,
    )


def _inputs(bins: Pass, prompt_of: PromptOf) -> Inputs:
    """A response without a prompt leaves its place as padding."""
    size = bins[0].size
    tokens_BT = np.zeros((len(bins), size), np.int32)
    positions_BT = np.zeros((len(bins), size), np.int32)
    spans_by_shard: list[list[Span]] = [[] for _ in bins]
    for shard, shard_bin in enumerate(bins):
        for passage, span in _spans(shard_bin, prompt_of):
            text = np.concatenate([prompt_of(passage), passage.response])
            span.write(tokens_BT[shard], text[:-1])
            span.write(positions_BT[shard], np.arange(span.length))
            spans_by_shard[shard].append(span)
    places = bins[0].kernel.lay_out(size, spans_by_shard)
    return Inputs(tokens_BT, positions_BT, places, reading_order(size, spans_by_shard))


def _spans(shard_bin: Bin, prompt_of: PromptOf) -> Iterator[tuple[Passage, Span]]:
    """Where each passage that has a prompt lies. Its own tokens start with the prompt's last."""
    passages = list(passages_of([shard_bin]))
    prompts: dict[tuple[int, ...], range] = {}
    next_response = 0
    next_prompt = sum(len(passage.response) for passage in passages)
    for passage in passages:
        own = range(next_response, next_response + len(passage.response))
        next_response = own.stop
        prompt = prompt_of(passage)
        if not prompt:
            continue
        if prompt not in prompts:
            prompts[prompt] = range(next_prompt, next_prompt + len(prompt) - 1)
            next_prompt = prompts[prompt].stop
        yield passage, Span(prompts[prompt], own)


def _student_prompt(passage: Passage) -> tuple[int, ...]:
    return passage.prompt


def _guide_prompt(passage: Passage) -> tuple[int, ...]:
    return passage.guide_prompt
