"""One step's learning: advantages, old log-probs, then an update for each mini-batch."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from hintrl.learning.groups import RowGroup, measure, to_rows
from hintrl.learning.packing import Pack, Packer, Row, unpack
from hintrl.model.decoder import Params
from hintrl.records import Group
from hintrl.rl import objective, optimizer
from hintrl.rl.losses import LossSettings, row_weights
from hintrl.rl.objective import Policy
from hintrl.rl.optimizer import AdamSettings, TrainState
from hintrl.tally import Tally
from hintrl.text.prompts import Prompter


class Learner:
    def __init__(
        self,
        policy: Policy,
        loss: LossSettings,
        adam: AdamSettings,
        packer: Packer,
        prompter: Prompter,
        state: TrainState,
        reference: Params | None = None,
        frozen: Params | None = None,
    ) -> None:
        self.policy, self.loss, self.adam, self.packer, self.prompter = policy, loss, adam, packer, prompter
        self.state = state
        self.reference = reference  # its own buffers: those of `state` are donated
        self.frozen = frozen or {}
        self.skipped_in_a_row = 0

    @property
    def weights(self) -> Params:
        return {**self.frozen, **self.state.params}

    def learn(self, groups: Sequence[Group], learning_rate: float, updates: int, tally: Tally) -> None:
        """Splits `groups`, in their order, into `updates` mini-batches and makes an update from each."""
        for name in ("tokens/trained", "groups/trained", "optim/skipped_updates"):
            tally.add(name, 0)
        mini_batches = self.prepare(groups, updates)
        if not mini_batches:
            return
        grads = optimizer.zero_grads(self.policy.model)
        for number, mini_batch in enumerate(mini_batches):
            grads = self.accumulate(mini_batch, grads, tally, fresh=number == 0)
            # A mini-batch whose groups were all skipped still steps: Adam's momentum moves the weights.
            self.state, grads, norm = optimizer.apply_grads(
                self.policy.model, self.adam, self.state, grads, learning_rate
            )
            if not math.isfinite(norm):
                self.skipped_in_a_row += 1
                tally.add("optim/skipped_updates", 1)
                continue
            if mini_batch:
                self.skipped_in_a_row = 0
            tally.average("optim/grad_norm", float(norm))

    def prepare(self, groups: Sequence[Group], updates: int) -> list[list[RowGroup]]:
        """Mini-batches of the groups that have a gradient, with everything that the sampling weights decide."""
        row_groups = [to_rows(group, self.loss, self.prompter) for group in groups]
        mini_batches = []
        for indices in np.array_split(range(len(groups)), min(updates, len(groups))) if groups else []:
            mini_batch = [row_groups[i] for i in indices]
            rows = [row for group in mini_batch for row in group.rows]
            weights = row_weights(
                [len(row.response) for row in rows], self.loss.aggregation, self.packer.max_new_tokens
            )
            for row, weight in zip(rows, weights, strict=True):
                row.weight = weight
            mini_batches.append(
                [g for g in mini_batch if g.rows and (g.has_advantage or not self.loss.needs_advantage)]
            )
        self._set_old_log_probs([row for mini_batch in mini_batches for group in mini_batch for row in group.rows])
        return mini_batches

    def accumulate(self, mini_batch: Sequence[RowGroup], grads: Params, tally: Tally, fresh: bool = True) -> Params:
        """Adds the mini-batch's gradient to `grads`. `fresh`: the weights are still those that sampled."""
        batches = list(self.packer.micro_batches(self._gated_packs(mini_batch)))
        results = []
        for packs in batches:
            tokens, terms = self.packer.tokens(packs), self.packer.terms(packs)
            grads, measures = objective.accumulate(self.policy, self.loss, self.weights, grads, tokens, terms)
            results.append(measures)

        results = jax.device_get(results)
        tally.average("loss", sum(float(measures.loss.sum()) for measures in results))
        for packs, measures in zip(batches, results, strict=True):
            scored = unpack(packs, measures.log_probs)
            for row, log_probs in scored.items():
                row.log_probs = log_probs
            count = sum(len(row.response) for row in scored)
            tally.add("tokens/trained", count)
            tally.average("policy/clipped_share", measures.clipped_tokens.sum() / count, count)
            if self.loss.kl_weight:
                tally.average("policy/kl", measures.kl_sum.sum() / count, count)
        for group in mini_batch:
            self._record(group, tally, fresh)
        return grads

    def _set_old_log_probs(self, rows: Sequence[Row]) -> None:
        """The sampler's log-probs serve wherever they are the right ones; the rest cost a forward pass."""
        loss, params = self.loss, self.weights
        reference = self._score(self.reference, rows) if self.reference else {}
        for row in rows:
            row.reference_log_probs, row.old_log_probs = reference.get(row), np.zeros(len(row.response), np.float32)
        rows = [row for row in rows if not row.off_policy]
        retrained = {
            r for r in rows if r.sampler_log_probs is None or (r.moved and loss.hinted_old_log_probs == "rescored")
        }
        sampled = [r for r in rows if r.sampler_log_probs is not None]
        again = [r for r in sampled if loss.gap_weight_cap or (loss.rescore and r not in retrained)]

        under_sampled = self._score(params, again, lambda row: row.sampled_prompt)
        under_trained = self._score(params, [row for row in rows if row in retrained])
        for row in rows:
            row.old_log_probs = under_trained.get(row, under_sampled.get(row, row.sampler_log_probs))
            if loss.gap_weight_cap and row.sampler_log_probs is not None:
                row.gap_weight = np.exp(
                    np.minimum(under_sampled[row] - row.sampler_log_probs, np.log(loss.gap_weight_cap))
                )

    def _gated_packs(self, mini_batch: Sequence[RowGroup]) -> list[Pack]:
        """The gate is a figure of the whole group, so a hinted group that is split gets a pass without gradients."""
        all_packs = []
        for group in mini_batch:
            packs = self.packer.packs(group.rows)
            all_packs += packs
            if not (group.hinted and self.loss.affinity_lambda):
                continue
            if len(packs) == 1:
                packs[0].measure_gate = True
                continue
            for row, log_probs in self._score(self.weights, group.rows).items():
                row.log_probs = log_probs
            gate = measure(group.rows, self.loss, self.packer.max_new_tokens, lambda row: row.old_log_probs)["gate"]
            for pack in packs:
                pack.gate = gate
        return all_packs

    def _score(
        self, params: Params, rows: Sequence[Row], prompt_of: Callable[[Row], tuple[int, ...]] = lambda row: row.prompt
    ) -> dict[Row, np.ndarray]:
        batches = list(self.packer.micro_batches(self.packer.packs(rows, prompt_of)))
        results = jax.device_get([objective.score(self.policy, params, self.packer.tokens(packs)) for packs in batches])
        return {
            row: x for packs, result in zip(batches, results, strict=True) for row, x in unpack(packs, result).items()
        }

    def _record(self, group: RowGroup, tally: Tally, fresh: bool) -> None:
        tally.add("groups/trained", 1)
        sampled = [row for row in group.rows if row.sampler_log_probs is not None]
        for row in sampled:
            if fresh and not row.moved:
                gap = np.abs(row.log_probs - row.sampler_log_probs)  # type: ignore[operator]
                tally.average("policy/sampler_gap", gap.mean(), len(gap))
        if not group.has_advantage:
            return
        cap = self.packer.max_new_tokens
        measured = measure(group.rows, self.loss, cap, lambda row: row.old_log_probs)
        for name in ("eur", "uc", "affinity"):
            tally.average(f"aapo/{name}", measured[name])
        if group.hinted and self.loss.affinity_lambda:
            tally.average("aapo/gate", measured["gate"])
        if group.hinted and sampled:
            tally.average(
                "hints/affinity", measure(sampled, self.loss, cap, lambda row: row.sampler_log_probs)["affinity"]
            )
