"""Lays rollouts out as micro-batches of a fixed shape, with each prompt once beside its responses."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hintrl import ladder
from hintrl.rl.objective import Terms, Tokens


@dataclass(eq=False)
class Row:
    """A rollout as the update sees it. The learner fills in the arrays, which have one value for each token."""

    prompt: tuple[int, ...]  # the one it is trained under
    sampled_prompt: tuple[int, ...]
    response: tuple[int, ...]
    sampler_log_probs: np.ndarray | None
    advantage: float
    off_policy: bool = False
    weight: float = 0.0
    old_log_probs: np.ndarray | None = None
    reference_log_probs: np.ndarray | None = None
    gap_weight: np.ndarray | None = None
    log_probs: np.ndarray | None = None  # under the weights that its update starts from

    @property
    def moved(self) -> bool:
        """It is trained under another prompt than it was sampled under."""
        return self.prompt != self.sampled_prompt


@dataclass
class Pack:
    """Rows of one group that share a prompt."""

    prompt: tuple[int, ...]
    rows: list[Row]
    gate: float = 1.0
    measure_gate: bool = False


@dataclass(frozen=True)
class Packer:
    packs_per_batch: int
    rows_per_pack: int
    max_prompt_tokens: int
    max_new_tokens: int

    def packs(
        self, rows: Iterable[Row], prompt_of: Callable[[Row], tuple[int, ...]] = lambda row: row.prompt
    ) -> list[Pack]:
        by_prompt: dict[tuple[int, ...], list[Row]] = {}
        for row in rows:
            by_prompt.setdefault(prompt_of(row), []).append(row)
        return [
            Pack(prompt, shared[start : start + self.rows_per_pack])
            for prompt, shared in by_prompt.items()
            for start in range(0, len(shared), self.rows_per_pack)
        ]

    def micro_batches(self, packs: Sequence[Pack]) -> Iterator[Sequence[Pack]]:
        for start in range(0, len(packs), self.packs_per_batch):
            yield packs[start : start + self.packs_per_batch]

    def tokens(self, packs: Sequence[Pack]) -> Tokens:
        U = ladder.length_rung(max(len(pack.prompt) for pack in packs), self.max_prompt_tokens)
        prompt_PU = np.zeros((self.packs_per_batch, U), np.int32)
        mask_PU = np.zeros(prompt_PU.shape, bool)
        inputs_PGT, targets_PGT = np.zeros((2, *self._response_shape(packs)), np.int32)
        for p, pack in enumerate(packs):
            *shared, last = pack.prompt
            prompt_PU[p, : len(shared)], mask_PU[p, : len(shared)] = shared, True
            for g, row in enumerate(pack.rows):
                inputs_PGT[p, g, : len(row.response)] = (last, *row.response[:-1])
                targets_PGT[p, g, : len(row.response)] = row.response
        return Tokens(prompt_PU, mask_PU, inputs_PGT, targets_PGT)

    def terms(self, packs: Sequence[Pack]) -> Terms:
        shape = self._response_shape(packs)
        mask = np.zeros(shape, bool)
        old, reference = np.zeros((2, *shape), np.float32)
        gap_weight = np.ones(shape, np.float32)
        advantages, weights = np.zeros((2, *shape[:2]), np.float32)
        off_policy = np.zeros(shape[:2], bool)
        gate, measure_gate = np.ones(shape[0], np.float32), np.zeros(shape[0], bool)
        for p, pack in enumerate(packs):
            gate[p], measure_gate[p] = pack.gate, pack.measure_gate
            for g, row in enumerate(pack.rows):
                live = p, g, slice(len(row.response))  # from the length: the pad id may be the stop id
                mask[live], old[live] = True, row.old_log_probs
                advantages[p, g], weights[p, g], off_policy[p, g] = row.advantage, row.weight, row.off_policy
                if row.reference_log_probs is not None:
                    reference[live] = row.reference_log_probs
                if row.gap_weight is not None:
                    gap_weight[live] = row.gap_weight
        return Terms(mask, old, reference, gap_weight, advantages, weights, off_policy, gate, measure_gate)

    def _response_shape(self, packs: Sequence[Pack]) -> tuple[int, int, int]:
        longest = max(len(row.response) for pack in packs for row in pack.rows)
        return self.packs_per_batch, self.rows_per_pack, ladder.length_rung(longest, self.max_new_tokens)


def unpack(packs: Sequence[Pack], values_PGT: np.ndarray) -> dict[Row, np.ndarray]:
    return {
        row: values_PGT[p, g, : len(row.response)] for p, pack in enumerate(packs) for g, row in enumerate(pack.rows)
    }
