"""What must not be in a compiled program: gathered logits, a copy of the KV cache, or a second copy of a weight."""

import math
from collections.abc import Iterator, Mapping

from benchmarks.hlo import Instruction, Program
from hintrl.planning import memory
from hintrl.planning.phases import RunShapes

SMALLEST_MATRIX = 2**19  # an adapter or a norm may be copied


def faults_in(run: RunShapes, texts: Mapping[str, str]) -> list[str]:
    """The faults of the compiled programs, which are given by their phases' names."""
    update = Program(texts["update"])
    faults = [f"update: {fault}" for fault in (*_vocabulary_traffic(run, update), *_stack_copies(run, update))]
    for name in ("prefill", "decode"):
        faults += [f"{name}: {fault}" for fault in _pool_copies(run, Program(texts[name]))]
    faults += [f"decode: {fault}" for fault in _decoding_faults(run, Program(texts["decode"]))]
    return list(dict.fromkeys(faults))


def _vocabulary_traffic(run: RunShapes, update: Program) -> Iterator[str]:
    """Only a head may travel along with the vocabulary: one copy of it, and outside the loop over chunks."""
    policy = run.rule.policy
    models = [policy.model, *([policy.guide.model] if policy.guide else [])]
    vocabs = {model.spec.vocab // parts for model in models for parts in (1, model.layout.shape.tensor)}
    for kernel, times in update.runs(unknown_trips=2):
        for array in kernel.results if kernel.is_collective else ():
            for vocab in vocabs & set(array.shape):
                is_head = any(model.spec.width % (array.size // vocab) == 0 for model in models)
                if times > 1 or not is_head:
                    yield f"{kernel.opcode} of {array}, {times} time(s)"


def _stack_copies(run: RunShapes, update: Program) -> Iterator[str]:
    """No new array may hold a matrix of all layers, or of all turns of their pattern. Gradients grow in place."""
    model = run.rule.policy.model
    turns = model.spec.depth // model.spec.period
    forbidden = set()
    for name, weight in model.spec.adapted().items():
        layers, *share = model.shardings([name])[name].shard_shape(weight.shape)
        each_turn = sum(number < model.spec.period for number in weight.layers)
        counts = [(layers,), (turns,), (turns * each_turn,), (turns, each_turn)]
        forbidden |= {_sides((*count, *share)) for count in counts if math.prod(count) > 2}  # gate and up are 2
    for kernel, _ in update.runs():
        for array in kernel.results:
            if _sides(array.shape) in forbidden and not update.is_in_place(kernel):
                yield f"{kernel.opcode} makes {array}"


def _pool_copies(run: RunShapes, program: Program) -> Iterator[str]:
    paging = run.sampler.paging
    pool = memory.abstract_pool(run.sampler.engine.model, paging.pages, paging.page_tokens)
    sides = _sides(pool.sharding.shard_shape(pool.shape))
    for kernel, _ in program.runs():
        if any(_sides(array.shape) == sides for array in kernel.results) and not program.is_in_place(kernel):
            yield f"{kernel.opcode} copies a pool"


def _decoding_faults(run: RunShapes, decode: Program) -> Iterator[str]:
    """Only a matmul may read a whole matrix, and no device may get every row's logits."""
    model = run.sampler.engine.model
    for kernel, _ in decode.runs():
        if kernel.opcode.startswith("all-gather") and any(model.spec.vocab in x.shape for x in kernel.results):
            yield f"{kernel.opcode} of the logits"
        for weight in filter(_is_matrix, kernel.operands):
            if not decode.flops(kernel) and decode.bytes_moved(kernel) >= 2 * weight.bytes:
                yield f"{kernel.opcode} copies the weight {weight.results[0]}"


def _is_matrix(array: Instruction) -> bool:
    """Whether it is a large array that the program was given, or that its loop carries, other than a cache."""
    while array.opcode == "bitcast":
        array = array.operands[0]
    is_given = array.opcode == "parameter" or (
        array.opcode == "get-tuple-element" and array.operands[0].opcode == "parameter"
    )
    return is_given and array.results[0].dtype == "bf16" and array.results[0].size >= SMALLEST_MATRIX


def _sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """What a transpose leaves of a shape."""
    return tuple(sorted(side for side in shape if side > 1))
