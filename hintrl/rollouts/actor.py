"""The policy as methods use it. It serves each request with a generator, which yields what it waits for."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from hintrl.grading.grader import Grader
from hintrl.interface.method import Ask, Grade, Request, Sample, refusal
from hintrl.interface.visit import Visit
from hintrl.interface.waits import Decode, Service, grading
from hintrl.records import Group, Prompt, Response, Rollout, Verdict
from hintrl.rollouts.runner import Runner
from hintrl.sampling.jobs import Completion, Job
from hintrl.sampling.sampler import Sampler
from hintrl.teaching.model_teacher import ModelTeacher
from hintrl.teaching.tutoring import Tutoring
from hintrl.text.prompts import Prompter


@dataclass(frozen=True)
class Actor(Runner):
    prompter: Prompter
    grader: Grader
    tutoring: Tutoring
    end_token: int

    def with_sampling(self, count: int, temperature: float, max_new_tokens: int) -> "Actor":
        """An actor with other settings, and a queue of its own, so that rows which are sampled ahead wait for it."""
        settings = replace(self.settings, group_size=count, temperature=temperature, max_new_tokens=max_new_tokens)
        sampler = Sampler(self.sampler.engine, self.sampler.paging, self.sampler.stop_strings)
        return replace(self, sampler=sampler, settings=settings)

    def serve(self, request: Request, visit: Visit, seed: int) -> Service[Any]:
        match request:
            case Sample():
                return self._sample(request, visit, seed)
            case Grade():
                return self._grade(request)
            case Ask() if request.policy or not self.tutoring.teacher:
                return self._ask_policy(request, visit, seed)
        return self.tutoring.serve(request, visit, seed)

    def fits(self, prompt: Prompt) -> bool:
        return self.prompter.fits(prompt) and self._room(prompt) > 0

    def _sample(self, request: Sample, visit: Visit, seed: int) -> Service[Group]:
        count = request.count or self.settings.group_size
        prompt = yield from self._as_shown(request.prompt, visit)
        if prompt != request.prompt:
            # Sampling the bare prompt again would be a re-roll, credited to a hint that was never shown.
            for earlier in visit.sampled:
                if earlier.rollouts[0].sampled_under == prompt and len(earlier.rollouts) == count:
                    return earlier

        job = Job(
            prompt=self.prompter.tokens(prompt),
            count=count,
            max_new_tokens=self._room(prompt),
            temperature=self.settings.temperature,
            seed=seed,
            bare_prompt=self.prompter.tokens(prompt.bare),
            step=visit.context.step,
        )
        completions: list[Completion] = yield Decode(self.sampler, job, is_graded=True)
        visit.context.tally.add("tokens/sampled", sum(len(completion.tokens) for completion in completions))
        visit.context.tally.average("prompt/length", len(job.bare_prompt))

        texts = [self.sampler.text_of(completion, self.prompter.tokenizer.decode) for completion in completions]
        responses = [
            Response(prompt.prefix + text, cut_off=not completion.finished, tokens=completion.tokens)
            for text, completion in zip(texts, completions, strict=True)
        ]
        verdicts = yield grading(self.grader, prompt.problem, responses)
        rollouts = [rollout_of(prompt, *graded) for graded in zip(completions, texts, verdicts, strict=True)]
        return Group(tuple(rollouts), spare_cut_off=self.settings.spare_cut_off_groups)

    def _as_shown(self, prompt: Prompt, visit: Visit) -> Service[Prompt]:
        """The prompt, or the bare one if its help is refused."""
        if not prompt.help:
            return prompt
        leak = yield from self.tutoring.find_leak(prompt.help, visit)
        refused = refusal(prompt, leak, visit.context)
        if not refused:
            return prompt
        visit.context.tally.add(refused)
        return prompt.bare

    def _grade(self, request: Grade) -> Service[Rollout]:
        prompt = request.prompt
        tokenizer = self.prompter.tokenizer
        whole = (*tokenizer.encode_response(request.text), self.end_token)
        tokens = whole[: max(self._room(prompt), 1)]
        cut_off = len(tokens) < len(whole)
        text = tokenizer.decode(tokens) if cut_off else request.text
        (verdict,) = yield grading(self.grader, prompt.problem, [Response(prompt.prefix + text, cut_off, tokens)])
        return Rollout(prompt, prompt, text, tokens, None, verdict, verdict.reward)

    def _ask_policy(self, request: Ask, visit: Visit, seed: int) -> Service[str]:
        policy = ModelTeacher(self.sampler, self.prompter, self.tutoring.settings.max_prompt_tokens)
        reply = yield from self.tutoring.ask(policy.reply, request, visit, seed)
        tally = visit.context.tally
        tally.add("tokens/sampled", reply.reply_tokens)
        tally.add("ask/calls")
        tally.add("ask/failures", int(bool(reply.failure)))
        tally.add("ask/shortened", int(reply.shortened))
        return "" if reply.failure else reply.text

    def _room(self, prompt: Prompt) -> int:
        """How many tokens a response may have. A forced prefix counts toward the cap."""
        prefix = len(self.prompter.tokens(prompt)) - len(self.prompter.tokens(prompt.with_prefix("")))
        return self.settings.max_new_tokens - prefix


def rollout_of(prompt: Prompt, completion: Completion, text: str, verdict: Verdict) -> Rollout:
    return Rollout(
        sampled_under=prompt,
        trained_under=prompt,
        text=text,
        tokens=tuple(completion.tokens),
        log_probs=tuple(completion.log_probs),
        verdict=verdict,
        reward=verdict.reward,
        entropy=fmean(completion.entropies),
        weight_steps=tuple(completion.weight_steps),
    )
