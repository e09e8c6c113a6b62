"""Runs the real method, scheduler, sampler and packer on a workload, with counters in place of the devices."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hintrl.assembly.phases import RunShapes
from hintrl.interface.episode import Episode
from hintrl.interface.method import Ask, FindLeak, Grade, Method, Request, Sample
from hintrl.interface.waits import Call, Decode, Service
from hintrl.learning.batches import has_gradient, old_source
from hintrl.learning.packing import Entry, Packer, entries_of
from hintrl.model.spec import Params
from hintrl.planning.workload import Workload
from hintrl.records import TIER_COLUMNS, Group, Outcome, Problem, Prompt, Rollout, Verdict
from hintrl.rl.settings import LossSettings
from hintrl.rollouts.actor import RolloutSettings, Server, rollout_of
from hintrl.run.budget import Budget
from hintrl.run.checkpoints import Progress
from hintrl.run.collector import Collector, record_step
from hintrl.sampling.choice import Choice
from hintrl.sampling.engine import Decoded, Engine
from hintrl.sampling.inputs import Prefills, Slots
from hintrl.sampling.jobs import Job
from hintrl.sampling.sampler import Sampler
from hintrl.support.seeding import derive_rng, derive_seed
from hintrl.teaching.parsing import LEVEL_KEYS

HINT_TOKENS = 60
REPLY_SHARE = 0.25  # of its limit, the median length of a teacher's reply
# It parses as SAGE's levels and as MENTOR's verdict.
REPLY = json.dumps({key: key for key in LEVEL_KEYS}) + " HIGH"


@dataclass
class Work:
    """What one model's programs did. Shards move in step, so each figure is that of one shard, or of the busiest."""

    decode_steps: Counter[int] = field(default_factory=Counter)  # by the number of slots
    prefills: Counter[int] = field(default_factory=Counter)  # calls, by their tokens
    cache_read: int = 0  # tokens
    all_cache_read: int = 0  # over all shards, for the share that was needed
    all_cache_needed: int = 0
    sampled: int = 0  # over all shards
    trained: int = 0  # tokens computed, padding included
    scored: int = 0
    taught: int = 0  # by the teacher's weights
    fullness: list[float] = field(default_factory=list)  # of the pool, whenever a row waited for pages


class CountingEngine(Engine):
    """Every row runs to its limit."""

    def __init__(self, real: Sampler) -> None:
        super().__init__(real.engine.model, real.engine.rule)
        self.work, self.sampler = Work(), Sampler(self, real.paging)
        self._read_at_once = self.model.paged_kernel.tokens_read_at_once(real.paging.page_tokens)

    def use(self, params: Params) -> None:
        pass

    def allocate(self, pages: int, page_tokens: int) -> None:
        pass

    def copy(self, source_BC: Any, target_BC: Any) -> None:
        pass

    def prefill(self, prefills: Prefills) -> None:
        self.work.prefills[prefills.pieces.bare_U[0].size] += 1

    def decode(self, slots: Slots) -> Decoded:
        gained_BS = np.minimum(slots.limit_BS - slots.written_BS, self.rule.chunk)
        step_C11 = np.arange(gained_BS.max())[:, None, None]
        needed_CBS = (slots.position_BS + 1 + step_C11) * (step_C11 < gained_BS)
        read_CB = (-(-needed_CBS // self._read_at_once) * self._read_at_once).sum(-1)
        work = self.work
        work.decode_steps[gained_BS.shape[1]] += len(step_C11)
        work.cache_read += int(read_CB.max(-1).sum())
        work.all_cache_read += int(read_CB.sum())
        work.all_cache_needed += int(needed_CBS.sum())
        work.sampled += int(gained_BS.sum())
        work.fullness += [1 - shard.pages.available / shard.pages.count for shard in self.sampler.out_of_pages]
        ones = np.ones(needed_CBS.shape, np.int32)
        return Decoded(gained_BS, Choice(ones, ones, ones))


@dataclass(frozen=True)
class StandIns(Server):
    """Serves requests as the `Actor` does, with lengths and verdicts that are drawn from the workload."""

    workload: Workload
    teacher: Sampler | None
    asks_policy: bool
    reply_tokens: int

    def fits(self, prompt: Prompt) -> bool:
        return True

    def tokens(self, prompt: Prompt) -> tuple[int, ...]:
        question, helped = (derive_seed(text) % 2**31 for text in (prompt.problem.id, prompt.help))
        return (question,) * self.workload.prompt_length + (helped,) * (HINT_TOKENS * bool(prompt.help))

    def serve(self, request: Request, episode: Episode, seed: int) -> Service[Any]:
        rng, workload, step = derive_rng(seed), self.workload, episode.context.step
        if isinstance(request, Ask):
            limit, sampler = (
                request.max_tokens or self.reply_tokens,
                self.sampler if request.policy or self.asks_policy else self.teacher,
            )
            message = (seed % 2**31,) * round(workload.prompt_length + workload.median_length)
            job = Job(message, 1, workload.draw(rng, REPLY_SHARE * limit, 1, limit), 1.0, seed, step=step)
            yield Decode(sampler, job) if sampler else Call(_ready())
            return REPLY
        if isinstance(request, FindLeak):
            yield _ready()
            return ""
        prompt, cap, typical = request.prompt, self.settings.max_new_tokens, workload.typical(derive_rng(episode.seed))
        if isinstance(request, Grade):
            yield _ready()
            return Rollout(
                prompt, prompt, "", (1,) * workload.draw(rng, typical, 1, cap)[0], None, Verdict(Outcome.CORRECT), 1.0
            )
        if prompt.help:
            yield _ready()  # the leak check
        lengths = workload.draw(rng, typical, request.count or self.settings.group_size, cap)
        job = Job(self.tokens(prompt), len(lengths), lengths, 1.0, seed, self.tokens(prompt.bare), step)
        completions = yield Decode(self.sampler, job)
        yield _ready()  # grading
        correct = self._correct(request, episode, len(lengths))
        verdicts = [Verdict(Outcome.CORRECT if n < correct else Outcome.WRONG) for n in range(len(lengths))]
        return Group(
            tuple(rollout_of(prompt, c, "", v) for c, v in zip(completions, verdicts, strict=True)), not correct
        )

    def _correct(self, request: Sample, episode: Episode, count: int) -> int:
        """On a ladder of three levels, a third of the rescues come at each."""
        number, workload = int(episode.problem.id), self.workload
        # Evenly spread fractions, so that a few problems already have the workload's shares.
        collapses, rescued, solved, level = (number * step % 1 for step in (0.618034, 0.414214, 0.732051, 0.302776))
        if collapses >= workload.collapsed:
            return count if solved < workload.solved else -(-count // 2)
        too_weak = request.label.startswith("level_") and int(request.label[-1]) <= int(3 * level)
        return -(-count // 2) * (request.prompt.hinted and rescued < workload.rescued and not too_weak)


class Simulation:
    def __init__(
        self, run: RunShapes, workload: Workload, settings: RolloutSettings, asks_policy: bool, reply_tokens: int
    ) -> None:
        self._run = run
        self.policy, self.teacher = CountingEngine(run.sampler), run.hint_teacher and CountingEngine(run.hint_teacher)
        teacher = self.teacher.sampler if self.teacher else None
        self._stand_ins = StandIns(self.policy.sampler, settings, 16_000, workload, teacher, asks_policy, reply_tokens)

    def train(
        self, method: Method, options: Mapping[str, Any], rollout: Any, updates: int, steps: int, seed: int = 0
    ) -> None:
        """Counts `steps` steps from the middle of a run. Under look-ahead, two come before them, to settle."""
        count, settling, progress = rollout.problems_per_step, 2 * rollout.look_ahead, Progress(step=500)
        problems = _problems(count * (steps + 2 * settling))
        collector = Collector(
            method,
            options,
            problems,
            self._stand_ins,
            seed,
            Budget(1000),
            count,
            rollout.max_rounds,
            rollout.look_ahead,
        )
        for number in range(settling + steps):
            if number == settling:
                self.policy.work = Work()
                if self.teacher:
                    self.teacher.work = Work()
            self.policy.sampler.use({}, progress.step)
            collected = collector.collect(progress, lambda: None)
            groups = [group for episode in collected.episodes for group in episode.groups if group.rollouts]
            self._update(groups, updates, self._run.rule.loss, progress.step)
            record_step(progress, collected, 0)

    def evaluate(self, problems: int) -> None:
        self._stand_ins.attempt(_problems(problems), 0)

    def _update(self, groups: Sequence[Group], updates: int, loss: LossSettings, step: int) -> None:
        """As `Batcher` does it, less the arrays. A gated group's later rows are taken to be scored ahead."""
        packer, tokens, work = self._run.batcher.packer, self._stand_ins.tokens, self.policy.work
        to_score, to_refer = [], []
        for number, share in enumerate(np.array_split(range(len(groups)), updates)):
            entries, gated = [], []
            for index in share:
                rollouts = groups[index].rollouts
                if not any(has_gradient(loss, r, r.reward - rollouts[0].reward) for r in rollouts):
                    continue
                for rollout in rollouts:
                    trained, sampled = (
                        Entry(tokens(x), rollout.tokens, index) for x in (rollout.trained_under, rollout.sampled_under)
                    )
                    old, cap = old_source(loss, rollout, moved := trained.prompt != sampled.prompt, step)
                    to_score += [sampled] * (old == "sampled" or (moved and cap > 0)) + [trained] * (
                        old == "trained" and number > 0
                    )
                    gated += [index] * bool(
                        loss.affinity_lambda and groups[index].hinted and (number or old != "trained")
                    )
                    told = tokens(rollout.teacher_prompt) if rollout.teacher_prompt else ()
                    entries.append(trained._replace(teacher_prompt=told))
            first_pass: dict[int, int] = {}
            passes = packer.pack(entries)
            later = [
                e for n, loads in enumerate(passes) for e in entries_of(loads) if first_pass.setdefault(e.cell, n) < n
            ]
            work.trained += sum(loads[0].size for loads in passes)
            work.taught += sum(loads[0].size for loads in passes if any(e.teacher_prompt for e in entries_of(loads)))
            work.scored += _computed(packer, [entry for entry in later if loss.couples_rows or entry.cell in gated])
            to_refer += [entry._replace(teacher_prompt=()) for entry in entries] * loss.needs_reference
        work.scored += _computed(packer, to_score) + _computed(packer, to_refer)


def _computed(packer: Packer, entries: Sequence[Entry]) -> int:
    return sum(loads[0].size for loads in packer.pack(entries))


def _problems(count: int) -> list[Problem]:
    tiers, solution = tuple((name, tuple("abcd")) for name in TIER_COLUMNS), "One step.\n" * 20
    return [Problem(str(n), "?", "!", solution, ("hint",), {}, LEVEL_KEYS, tiers) for n in range(1, count + 1)]


def _ready() -> Future:
    future: Future = Future()
    future.set_result(None)
    return future
