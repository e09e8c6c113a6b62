"""Problems, lengths, verdicts and replies that are drawn from a workload, so that a method can run without a model."""

import json
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from hintrl.methods.requests import Ask, Grade, Request, Sample, Score, Write
from hintrl.planning.workload import Workload
from hintrl.records import TIER_COLUMNS, Group, Outcome, Passage, Problem, Prompt, Rollout, Verdict
from hintrl.rollouts.actor import Actor
from hintrl.rollouts.drafts import Draft
from hintrl.rollouts.visit import Visit
from hintrl.rollouts.waits import OnDevices, ScoringJob, Service, TeacherCall, Together, ToolWork
from hintrl.sampling.jobs import Job
from hintrl.sampling.sampler import Sampler
from hintrl.support import buckets
from hintrl.support.seeding import derive_rng, derive_seed
from hintrl.teaching.parsing import LEVEL_KEYS

HINT_TOKENS = 60
REPLY_SHARE = 0.25  # of its limit, the median length of a teacher's reply
REPLY = json.dumps({key: key for key in LEVEL_KEYS}) + " HIGH"  # it parses as SAGE's levels and as MENTOR's verdict


def stand_in_problems(count: int) -> list[Problem]:
    """Problems that each have every kind of hint that a method may need."""
    tiers = tuple((name, tuple("abcd")) for name in TIER_COLUMNS)
    return [
        Problem(str(number), "?", "!", solution="One step.\n" * 20, hints=("hint",), levels=LEVEL_KEYS, tiers=tiers)
        for number in range(1, count + 1)
    ]


@dataclass(frozen=True, kw_only=True)
class SimulatedActor(Actor):
    """Serves requests as the `Actor` does, and waits for the same things."""

    workload: Workload
    teacher: Sampler | None
    asks_policy: bool
    reply_tokens: int
    # It reads no text, and so has none of these.
    prompter: Any = None
    grader: Any = None
    hint_service: Any = None
    end_token: int = 0

    def fits(self, prompt: Prompt) -> bool:
        return True

    def room_for(self, problem: Problem) -> int:
        return self.settings.max_new_tokens

    def tokens(self, prompt: Prompt) -> tuple[int, ...]:
        if prompt.message is not None:
            return self._message(derive_seed(prompt.problem.id, prompt.message))
        question = (_token_for(prompt.problem.id),) * self.workload.prompt_length
        hint = (_token_for(prompt.help),) * HINT_TOKENS if prompt.help else ()
        return question + prompt.start.tokens + hint

    def serve(self, request: Request, visit: Visit, seed: int) -> Service[Any]:
        match request:
            case Sample():
                return self._sample(request, visit, seed)
            case Grade():
                return self._draw_grade(request, visit, seed)
            case Ask():
                return self._ask(request, visit, seed)
            case Write():
                return self._write(request, visit, seed)
            case Score():
                return self._score(request, visit)
        return self._find_leak(request.hint, visit)

    def _sample(self, request: Sample, visit: Visit, seed: int) -> Service[Group]:
        prompt = request.prompt
        if prompt.help:
            yield from self._find_leak(prompt.help, visit)
        started = len(prompt.start.tokens)
        cap = request.max_new_tokens or self.settings.max_new_tokens
        whole_lengths = self._lengths(visit, seed, request.count or self.settings.group_size, cap)
        lengths = [max(length - started, 1) for length in whole_lengths]
        job = Job(self.tokens(prompt), len(lengths), lengths, 1.0, seed, self.tokens(prompt.bare), visit.context.step)
        if self.workload.turns > 1:
            drafts = yield Together([self._episode(job, row, cap) for row in range(job.count)])
        else:
            completions = yield OnDevices(self.sampler, job, is_graded=True)
            drafts = list(map(Draft.of, completions))
        yield _ready()  # the verdicts

        correct = self._correct(request, visit, len(lengths))
        rollouts = []
        for number, draft in enumerate(drafts):
            verdict = Verdict(Outcome.CORRECT if number < correct else Outcome.WRONG)
            rollouts.append(draft.rollout(prompt, "", verdict))
        return Group(tuple(rollouts))

    def _episode(self, group: Job, row: int, cap: int) -> Service[Draft]:
        draft = Draft()
        bookmark = None
        for length in self.workload.split(derive_rng(group.seed, row), group.limits[row], cap):
            if draft.tokens:
                yield ToolWork(_ready())
                draft.add_context((1,) * self.workload.result_length)
            text = (*group.prompt, *draft.tokens)
            job = replace(group, prompt=text, count=1, max_new_tokens=length, is_turn=True, after=bookmark)
            (completion,) = yield OnDevices(self.sampler, job)
            draft.add_sampled(completion)
            bookmark = completion.bookmark
        return draft

    def _draw_grade(self, request: Grade, visit: Visit, seed: int) -> Service[Rollout]:
        yield _ready()
        (length,) = self._lengths(visit, seed, 1, self.settings.max_new_tokens)
        return Rollout(request.prompt, request.prompt, "", (1,) * length, None, Verdict(Outcome.CORRECT), 1.0)

    def _ask(self, request: Ask, visit: Visit, seed: int) -> Service[str]:
        sampler = self.sampler if request.policy or self.asks_policy else self.teacher
        if not sampler:
            yield TeacherCall(_ready())
            return REPLY
        limit = request.max_tokens or self.reply_tokens
        lengths = self.workload.draw(derive_rng(seed), REPLY_SHARE * limit, 1, limit)
        yield OnDevices(sampler, Job(self._message(seed), 1, lengths, 1.0, seed, step=visit.context.step))
        return REPLY

    def _write(self, request: Write, visit: Visit, seed: int) -> Service[Group]:
        prompt = Prompt(visit.problem, message=request.message)
        limit = request.max_new_tokens or self.settings.max_new_tokens
        count = request.count or self.settings.group_size
        lengths = self.workload.draw(derive_rng(seed), REPLY_SHARE * limit, count, limit)
        job = Job(self.tokens(prompt), count, lengths, 1.0, seed, step=visit.context.step)
        completions = yield OnDevices(self.sampler, job)
        replies = []
        for number, completion in enumerate(completions):
            completion.ends_in_stop_id = True
            replies.append(Draft.of(completion).rollout(prompt, f"<hint>{number}</hint>", Verdict(Outcome.NO_ANSWER)))
        return Group(tuple(replies))

    def _score(self, request: Score, visit: Visit) -> Service[tuple[float, ...]]:
        passage = Passage(self.tokens(request.prompt), request.rollout.tokens)
        yield OnDevices(self.scoring, ScoringJob(passage, visit.context.step))
        # They differ between hints, as real ones do: a group of equal rewards would not be trained.
        return (-derive_rng(request.rollout.sampled_under.help).random(),) * len(passage.response)

    def _message(self, seed: int) -> tuple[int, ...]:
        """The ids of a message that is as long as a question and a response together."""
        return (seed % 2**31,) * round(self.workload.prompt_length + self.workload.median_length)

    def _find_leak(self, hint: str, visit: Visit) -> Service[str]:
        key = hint, visit.problem.answer
        if key not in visit.leaks:
            yield _ready()
        return visit.leaks.setdefault(key, "")

    def _lengths(self, visit: Visit, seed: int, count: int, cap: int) -> list[int]:
        typical = self.workload.typical(derive_rng(visit.seed))
        return self.workload.draw(derive_rng(seed), typical, count, cap)

    def _correct(self, request: Sample, visit: Visit, count: int) -> int:
        """How many rollouts of the group are correct. Of three levels of hint, each makes a third of the rescues."""

        def fraction(stride: float) -> float:
            """Spread evenly over the problems, so that a few already have the workload's shares."""
            return int(visit.problem.id) * stride % 1

        half = buckets.ceil_div(count, 2)
        if fraction(0.618034) >= self.workload.collapsed:
            return count if fraction(0.732051) < self.workload.solved else half
        can_be_rescued = fraction(0.414214) < self.workload.rescued
        weak_levels = int(3 * fraction(0.302776))
        is_too_weak = request.label.startswith("level_") and int(request.label[-1]) <= weak_levels
        return half if request.prompt.hinted and can_be_rescued and not is_too_weak else 0


def _token_for(text: str) -> int:
    return derive_seed(text) % 2**31


def _ready() -> Future:
    future: Future = Future()
    future.set_result(None)
    return future
