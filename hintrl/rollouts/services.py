"""Serves one request. Each service is a generator that yields what it waits for, to the scheduler."""

from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hintrl import ladder
from hintrl.errors import HintRLError
from hintrl.grading.grader import Grader
from hintrl.methods.interface import Ask, Grade, Request, Sample
from hintrl.records import Group, Outcome, Prompt, Response, Rollout
from hintrl.rl.collapse import is_collapsed
from hintrl.rollouts.episode import Episode
from hintrl.sampling.sampler import Completion, Job
from hintrl.sampling.stops import StopStrings
from hintrl.text.prompts import Prompter

Service = Generator[Job | Future, Any, Any]


@dataclass(frozen=True)
class RolloutSettings:
    """The config's `rollout` section describes each field."""

    group_size: int
    max_new_tokens: int
    temperature: float
    spare_cut_off_groups: bool


@dataclass(frozen=True)
class Services:
    prompter: Prompter
    grader: Grader
    settings: RolloutSettings
    context_length: int
    end_token: int
    stop_strings: StopStrings | None = None

    def serve(self, request: Request, episode: Episode, seed: int) -> Service:
        match request:
            case Sample():
                return self._sample(request, episode, seed)
            case Grade():
                return self._grade(request)
            case Ask():
                return self._ask_policy(request, episode, seed)
        raise HintRLError(f"A method must yield Sample, Grade, Ask or a list of them, not {type(request).__name__}.")

    def _sample(self, request: Sample, episode: Episode, seed: int) -> Service:
        prompt, tally = request.prompt, episode.context.tally
        count = self.settings.group_size if request.count is None else request.count
        if count < 1:
            raise HintRLError(f"A method asked for {count} rollouts. Sample needs a count of at least 1.")
        if prompt.hint and not self.prompter.fits(prompt):
            tally.add("hints/too_long")
            prompt = replace(prompt, hint=None)
            # Sampling the bare prompt again would be a re-roll, credited to a hint that was never shown.
            for earlier in episode.sampled:
                if earlier.rollouts[0].sampled_under == prompt and len(earlier.rollouts) == count:
                    return earlier

        tokens = self.prompter.tokens(prompt)
        room = max(self.settings.max_new_tokens - self._prefix_length(prompt), 1)
        job = Job(tokens, count, room, self.settings.temperature, seed, self.prompter.tokens(prompt.bare))
        completions: list[Completion] = yield job
        tally.add("tokens/sampled", sum(len(completion.tokens) for completion in completions))

        texts = [self._text(completion) for completion in completions]
        responses = [
            Response(prompt.prefix + text, not c.finished, c.tokens) for text, c in zip(texts, completions, strict=True)
        ]
        verdicts = yield self.grader.submit(prompt.problem, responses)
        rollouts = tuple(
            Rollout(prompt, prompt, text, tuple(c.tokens), tuple(c.log_probs), v, v.reward, float(np.mean(c.entropies)))
            for text, c, v in zip(texts, completions, verdicts, strict=True)
        )
        return Group(rollouts, self._collapsed(rollouts))

    def _grade(self, request: Grade) -> Service:
        prompt, tokenizer = request.prompt, self.prompter.tokenizer
        tokens = (*tokenizer.encode_response(request.text), self.end_token)
        room = max(self.settings.max_new_tokens - self._prefix_length(prompt), 1)
        text = request.text if len(tokens) <= room else tokenizer.decode(tokens[:room])
        (verdict,) = yield self.grader.submit(
            prompt.problem, [Response(prompt.prefix + text, len(tokens) > room, tokens[:room])]
        )
        return Rollout(prompt, prompt, text, tokens[:room], None, verdict, verdict.reward)

    def _ask_policy(self, request: Ask, episode: Episode, seed: int) -> Service:
        tokens = self.prompter.message_tokens(request.message)
        room = min(request.max_tokens, self.context_length - len(tokens))
        if room < 1:
            episode.context.tally.add("ask/too_long")
            return ""
        (completion,) = yield Job(tokens, 1, room, request.temperature, seed)
        episode.context.tally.add("tokens/sampled", len(completion.tokens))
        return self._text(completion)

    def _prefix_length(self, prompt: Prompt) -> int:
        return len(self.prompter.tokens(prompt)) - len(self.prompter.tokens(prompt.with_prefix("")))

    def _text(self, completion: Completion) -> str:
        text = self.prompter.tokenizer.decode(completion.tokens[: -1 if completion.ends_in_stop_id else None])
        return self.stop_strings.trim(text) if self.stop_strings else text

    def _collapsed(self, rollouts: Sequence[Rollout]) -> bool:
        flags = np.zeros((3, 1, ladder.next_power_of_two(len(rollouts))), bool)
        flags[:, 0, : len(rollouts)] = np.transpose(
            [(r.correct, r.judged, r.outcome is Outcome.CUT_OFF) for r in rollouts]
        )
        return bool(np.asarray(is_collapsed(*flags, self.settings.spare_cut_off_groups))[0])
