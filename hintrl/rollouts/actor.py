"""The policy as methods use it. It serves each request with a generator, which yields what it waits for."""

import abc
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import jax
import numpy as np

from hintrl.grading.grader import Grader
from hintrl.interface.episode import Episode
from hintrl.interface.method import Ask, Context, Grade, Request, Sample, Steps
from hintrl.interface.waits import Decode, Service, Together, grading
from hintrl.records import Group, Outcome, Problem, Prompt, Response, Rollout, Verdict
from hintrl.rl.collapse import is_collapsed
from hintrl.rollouts.scheduler import Scheduler
from hintrl.sampling.jobs import Completion, Job
from hintrl.sampling.sampler import Sampler
from hintrl.support import ladder
from hintrl.support.seeding import derive_rng, derive_seed
from hintrl.teaching.model_teacher import ModelTeacher
from hintrl.teaching.tutoring import Tutoring
from hintrl.text.prompts import Prompter

GROUPS_AT_ONCE = 256  # the detector's input is padded to this, so that it has one shape
_detect = jax.jit(is_collapsed)


@dataclass(frozen=True)
class RolloutSettings:
    """The config's `rollout` section describes each field."""

    group_size: int
    max_new_tokens: int
    temperature: float
    spare_cut_off_groups: bool
    max_requests: int
    drops_leaks: bool
    drift_chunks: int  # teacher.wait_tokens, in chunks


@dataclass(frozen=True)
class Server(abc.ABC):
    """Runs methods on problems. `hintrl plan` has one that only counts."""

    sampler: Sampler
    settings: RolloutSettings
    message_chars: int

    @abc.abstractmethod
    def serve(self, request: Request, episode: Episode, seed: int) -> Service[Any]: ...

    @abc.abstractmethod
    def fits(self, prompt: Prompt) -> bool: ...

    def episode(self, problem: Problem, names: Sequence[int | str], **context: Any) -> Episode:
        """`names` and the problem fix its randomness. Outside training, `context` may be left empty."""
        seed, settings = derive_seed(*names, problem.id), self.settings
        known = {"group_size": settings.group_size, "max_new_tokens": settings.max_new_tokens, **context}
        known |= {"fits": self.fits, "message_chars": self.message_chars, "drops_leaks": settings.drops_leaks}
        return Episode(problem, Context(rng=derive_rng(seed), **known), seed)

    def scheduler(self, on_done: Callable[[Episode], object] = lambda episode: None) -> Scheduler:
        return Scheduler(self.serve, self.settings.max_requests, self.settings.drift_chunks, on_done)

    def serve_each(
        self,
        requests: Sequence[Sample | Grade],
        names: Sequence[int | str],
        on_done: Callable[[Episode], object] = lambda episode: None,
    ) -> list[Episode]:
        """Each request in an episode of its own, which holds the reply. A problem that comes again gets a new seed."""
        scheduler, episodes, seen = self.scheduler(on_done), [], Counter[str]()
        for request in requests:

            def once(problem: Problem, context: Context, request: Request = request) -> Steps:
                yield request
                return []

            problem = request.prompt.problem
            episodes.append(self.episode(problem, [*names, seen[problem.id]] if seen[problem.id] else names))
            seen[problem.id] += 1
            scheduler.start(once, episodes[-1:])
        scheduler.finish(episodes)
        return episodes

    def attempt(
        self, problems: Sequence[Problem], seed: int, on_done: Callable[[Episode], object] = lambda episode: None
    ) -> list[Group]:
        """Evaluation's groups: it never has hints."""
        episodes = self.serve_each([Sample(Prompt(problem)) for problem in problems], [seed, "eval"], on_done)
        return [episode.sampled[0] for episode in episodes]


@dataclass(frozen=True)
class Actor(Server):
    prompter: Prompter
    grader: Grader
    tutoring: Tutoring
    end_token: int

    def with_sampling(self, count: int, temperature: float, max_new_tokens: int) -> "Actor":
        """It has a queue of its own, so that rows which are sampled ahead wait while it runs."""
        settings = replace(self.settings, group_size=count, temperature=temperature, max_new_tokens=max_new_tokens)
        sampler = Sampler(self.sampler.engine, self.sampler.paging, self.sampler.stop_strings)
        return replace(self, sampler=sampler, settings=settings)

    def serve(self, request: Request, episode: Episode, seed: int) -> Service[Any]:
        match request:
            case Sample():
                return self._sample(request, episode, seed)
            case Grade():
                return self._grade(request)
            case Ask() if request.policy or not self.tutoring.teacher:
                return self._ask_policy(request, episode, seed)
        return self.tutoring.serve(request, episode, seed)

    def fits(self, prompt: Prompt) -> bool:
        return self.prompter.fits(prompt) and self._room(prompt) > 0

    def _sample(self, request: Sample, episode: Episode, seed: int) -> Service[Group]:
        count = self.settings.group_size if request.count is None else request.count
        prompt = yield from self._admitted(request.prompt, episode)
        if prompt != request.prompt:
            # Sampling the bare prompt again would be a re-roll, credited to a hint that was never shown.
            for earlier in episode.sampled:
                if earlier.rollouts[0].sampled_under == prompt and len(earlier.rollouts) == count:
                    return earlier

        tokens, bare_tokens = self.prompter.tokens(prompt), self.prompter.tokens(prompt.bare)
        job = Job(tokens, count, self._room(prompt), self.settings.temperature, seed, bare_tokens, episode.context.step)
        completions: list[Completion] = yield Decode(self.sampler, job)
        episode.context.tally.add("tokens/sampled", sum(len(completion.tokens) for completion in completions))
        episode.context.tally.average("prompt/length", len(bare_tokens))

        texts = [self.sampler.text_of(completion, self.prompter.tokenizer.decode) for completion in completions]
        responses = [
            Response(prompt.prefix + x, not c.finished, c.tokens) for x, c in zip(texts, completions, strict=True)
        ]
        verdicts = yield grading(self.grader, prompt.problem, responses)
        rollouts = tuple(rollout_of(prompt, *sampled) for sampled in zip(completions, texts, verdicts, strict=True))
        spared = self.settings.spare_cut_off_groups
        return Group(rollouts, (yield Together(find_collapsed, (rollouts, spared))), spared)

    def _admitted(self, prompt: Prompt, episode: Episode) -> Service[Prompt]:
        """The prompt, or the bare one if its help is too long or is a leak that must be dropped."""
        if not prompt.help:
            return prompt
        leak = yield from self.tutoring.find_leak(prompt.help, episode)
        if leak and self.settings.drops_leaks:
            episode.context.tally.add("hints/dropped")
        elif not self.fits(prompt):
            episode.context.tally.add("hints/too_long")
        else:
            return prompt
        return prompt.bare

    def _grade(self, request: Grade) -> Service[Rollout]:
        prompt, tokenizer = request.prompt, self.prompter.tokenizer
        tokens, room = (*tokenizer.encode_response(request.text), self.end_token), max(self._room(prompt), 1)
        text = request.text if len(tokens) <= room else tokenizer.decode(tokens[:room])
        response = Response(prompt.prefix + text, len(tokens) > room, tokens[:room])
        (verdict,) = yield grading(self.grader, prompt.problem, [response])
        return Rollout(prompt, prompt, text, tokens[:room], None, verdict, verdict.reward)

    def _ask_policy(self, request: Ask, episode: Episode, seed: int) -> Service[str]:
        policy = ModelTeacher(self.sampler, self.prompter, self.tutoring.settings.max_prompt_tokens)
        reply = yield from self.tutoring.ask(policy.reply, request, episode, seed)
        episode.context.tally.add("tokens/sampled", reply.reply_tokens)
        for name, counted in {"calls": True, "failures": reply.failure, "shortened": reply.shortened}.items():
            episode.context.tally.add(f"ask/{name}", int(bool(counted)))
        return "" if reply.failure else reply.text

    def _room(self, prompt: Prompt) -> int:
        """A forced prefix counts toward the cap on new tokens."""
        prefix = len(self.prompter.tokens(prompt)) - len(self.prompter.tokens(prompt.with_prefix("")))
        return self.settings.max_new_tokens - prefix


def rollout_of(prompt: Prompt, completion: Completion, text: str, verdict: Verdict) -> Rollout:
    tokens, log_probs, entropy = tuple(completion.tokens), tuple(completion.log_probs), fmean(completion.entropies)
    steps = tuple(completion.weight_steps)
    return Rollout(prompt, prompt, text, tokens, log_probs, verdict, verdict.reward, entropy, weight_steps=steps)


def find_collapsed(groups: Sequence[tuple[Sequence[Rollout], bool]]) -> list[bool]:
    """One masked call for all the groups, each given with whether it is spared if all of it was cut off."""
    P, G = ladder.doubled(GROUPS_AT_ONCE, len(groups)), ladder.next_power_of_two(max(len(x) for x, _ in groups))
    flags_PG, spared_P = np.zeros((3, P, G), bool), np.zeros(P, bool)
    for p, (rollouts, spared) in enumerate(groups):
        spared_P[p] = spared
        flags_PG[:, p, : len(rollouts)] = np.transpose(
            [(r.correct, r.judged, r.outcome is Outcome.CUT_OFF) for r in rollouts]
        )
    return np.asarray(_detect(*flags_PG, spared_P))[: len(groups)].tolist()
