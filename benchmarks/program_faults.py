"""What must not be in a compiled program: gathered logits, a copy of the KV cache, or a second copy of a weight."""

from collections import Counter
from collections.abc import Iterator, Mapping

from benchmarks.hlo import Array, Program
from hintrl.model import placement
from hintrl.model.spec import STACKED
from hintrl.planning import memory
from hintrl.planning.phases import RunShapes

SMALLEST_MATRIX = 2**16  # an adapter or a norm may be copied


def faults_in(run: RunShapes, texts: Mapping[str, str]) -> list[str]:
    """The faults of the compiled programs, which are given by their phases' names."""
    update = Program(texts["update"])
    faults = [f"update: {fault}" for fault in (*_vocabulary_traffic(run, update), *_stack_copies(run, update))]
    for name in ("prefill", "decode"):
        faults += [f"{name}: {fault}" for fault in _sampling_faults(run, Program(texts[name]))]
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
    """No new array may hold a matrix of several layers. The gradient's stacks are updated in place."""
    weights = memory.trained_with(run.rule)
    stacks = [x.sharding.shard_shape(x.shape) for name, x in weights.items() if name.startswith(STACKED)]
    shares = [share for share in (Array("", shape[1:]) for shape in stacks) if share.size >= SMALLEST_MATRIX]
    for kernel, _ in update.runs():
        for array in kernel.results:
            is_stack = any(array.size > share.size and Counter(share.shape) < Counter(array.shape) for share in shares)
            if is_stack and not update.is_in_place(kernel):
                yield f"{kernel.opcode} makes {array}"


def _sampling_faults(run: RunShapes, program: Program) -> Iterator[str]:
    model = run.sampler.engine.model
    paging = run.sampler.paging
    pool = memory.abstract_pool(model, paging.pages, paging.page_tokens)
    weights = placement.abstract_placed(model, memory.abstract_weights(model))
    shapes = [x.sharding.shard_shape(x.shape) for x in (pool, *weights.values())]
    shapes += [x.shape for x in weights.values()]
    kept = {_sides(shape) for shape in shapes if Array("", shape).size >= SMALLEST_MATRIX}
    for kernel, _ in program.runs():
        for array in kernel.results:
            if _sides(array.shape) in kept and not program.is_in_place(kernel):
                yield f"{kernel.opcode} copies a pool or a weight, {array}"
            if kernel.opcode.startswith("all-gather") and model.spec.vocab in array.shape:
                yield f"{kernel.opcode} of {array}"


def _sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """What a transpose leaves of a shape."""
    return tuple(sorted(side for side in shape if side > 1))
