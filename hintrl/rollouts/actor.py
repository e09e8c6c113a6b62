"""Serves a method's requests with the policy. Each is served by a generator, which yields what it waits for."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hintrl.branches import Forced, Start
from hintrl.errors import HintRLError
from hintrl.grading.grader import Grader
from hintrl.keys import RolloutSettings
from hintrl.messages import Episode, Message
from hintrl.methods.requests import Ask, Context, Grade, Request, Sample, Score, Write, refusal
from hintrl.records import Ending, Group, Outcome, Passage, Problem, Prompt, Response, Rollout, Verdict
from hintrl.rollouts.caller import ask_once
from hintrl.rollouts.drafts import Draft
from hintrl.rollouts.episodes import REPLAY_DIFFERS, EpisodeRunner
from hintrl.rollouts.hint_service import HintService
from hintrl.rollouts.model_teacher import ModelTeacher
from hintrl.rollouts.scheduler import Delays, Scheduler
from hintrl.rollouts.supplied import Supplied, supplied_ids
from hintrl.rollouts.toolkit import Toolkit
from hintrl.rollouts.visit import Visit
from hintrl.rollouts.waits import OnDevices, ScoringJob, ScoringQueue, Service, Together, grading
from hintrl.sampling.jobs import Completion, Job
from hintrl.sampling.sampler import Sampler
from hintrl.sampling.stops import StopStrings
from hintrl.support.seeding import derive_rng, derive_seed
from hintrl.text.prompts import Prompter

OnDone = Callable[[Visit], object]


@dataclass(frozen=True)
class Actor:
    """The policy as methods use it. It turns problems into visits, and serves their requests."""

    sampler: Sampler
    settings: RolloutSettings
    delays: Delays
    drops_leaks: bool
    message_chars: int  # about how long an `Ask` may be
    scoring: ScoringQueue
    prompter: Prompter
    grader: Grader
    hint_service: HintService
    end_token: int
    toolkits: Mapping[str, Toolkit] = field(default_factory=dict)  # of the sources whose rollouts are episodes

    def visit(self, problem: Problem, names: Sequence[int | str], **known: Any) -> Visit:
        """A visit whose randomness `names` and the problem fix. `known` are further fields of its `Context`."""
        seed = derive_seed(*names, problem.id)
        context = Context(
            group_size=self.settings.group_size,
            max_new_tokens=self.settings.max_new_tokens,
            rng=derive_rng(seed),
            fits=self.fits,
            message_chars=self.message_chars,
            drops_leaks=self.drops_leaks,
            **known,
        )
        return Visit(problem, context, seed)

    def scheduler(self, on_done: OnDone = lambda visit: None) -> Scheduler:
        return Scheduler(self.serve, self.settings.max_requests, self.delays, on_done)

    def serve_each(
        self,
        requests: Sequence[Sample | Grade],
        names: Sequence[int | str],
        on_done: OnDone = lambda visit: None,
        on_chunk: Callable[[], None] = lambda: None,
    ) -> list[Visit]:
        """A visit for each request, which holds its reply. A problem that comes again gets a new seed."""
        scheduler = self.scheduler(on_done)
        visits = []
        seen = Counter[str]()
        for request in requests:
            problem = request.prompt.problem
            repeat = [seen[problem.id]] if seen[problem.id] else []
            seen[problem.id] += 1
            visits.append(self.visit(problem, [*names, *repeat]))
        self.queue_for_environments(visits, [getattr(request, "count", None) for request in requests])
        for request, visit in zip(requests, visits, strict=True):
            scheduler.start(functools.partial(ask_once, request), [visit])
        scheduler.finish(visits, on_chunk)
        return visits

    def queue_for_environments(self, visits: Sequence[Visit], counts: Sequence[int | None] = ()) -> None:
        """Has visits wait for earlier ones, so that no more environments are in use than in a step of training."""
        group_size = max((count or self.settings.group_size for count in counts), default=self.settings.group_size)
        for source, toolkit in self.toolkits.items():
            its_own = [visit for visit in visits if toolkit.environment_class and visit.problem.source == source]
            at_once = max(toolkit.episodes_per_step // group_size, 1)
            for earlier, later in zip(its_own, its_own[at_once:], strict=False):
                later.waits_for = earlier

    def attempt(
        self,
        problems: Sequence[Problem],
        seed: int,
        on_done: OnDone = lambda visit: None,
        on_chunk: Callable[[], None] = lambda: None,
    ) -> list[Group]:
        """A group for each problem, sampled without hints, for evaluation.

        `on_chunk` is called between chunks, and may raise to stop.
        A response gets the room that its prompt leaves in the model's context. With none, the problem has failed.
        """
        rooms = [self.room_for(problem) for problem in problems]
        requests = [
            Sample(Prompt(problem), max_new_tokens=room if room < self.settings.max_new_tokens else None)
            for problem, room in zip(problems, rooms, strict=True)
            if room > 0
        ]
        visits = iter(self.serve_each(requests, [seed, "eval"], on_done, on_chunk))
        return [
            next(visits).sampled[0] if room > 0 else unanswered(problem, self.settings.group_size)
            for problem, room in zip(problems, rooms, strict=True)
        ]

    def with_sampling(self, count: int, temperature: float, max_new_tokens: int) -> "Actor":
        """An actor with other settings, and a queue of its own, so that rows which are sampled ahead wait for it."""
        settings = replace(self.settings, group_size=count, temperature=temperature, max_new_tokens=max_new_tokens)
        sampler = Sampler(self.sampler.engine, self.sampler.paging, self.sampler.stop_strings)
        return replace(self, sampler=sampler, settings=settings)

    def serve(self, request: Request, visit: Visit, seed: int) -> Service[Any]:
        """A generator that yields what the request waits for, and returns its reply."""
        match request:
            case Sample():
                return self._sample(request, visit, seed)
            case Grade():
                return self._grade(request, visit)
            case Write():
                return self._write(request, visit, seed)
            case Score():
                return self._score(request, visit)
            case Ask() if request.policy or not self.hint_service.teacher:
                return self._ask_policy(request, visit, seed)
        return self.hint_service.serve(request, visit, seed)

    def fits(self, prompt: Prompt) -> bool:
        """Whether the prompt's hints and its forced start have room."""
        toolkit = self.toolkits.get(prompt.problem.source)
        has_turns_left = not toolkit or prompt.start.turns < toolkit.settings.max_turns
        return has_turns_left and self.prompter.fits(prompt) and self._room(prompt) > 0

    def room_for(self, problem: Problem) -> int:
        """How many tokens a response to the bare prompt may have."""
        context = self.sampler.engine.model.spec.context
        return min(self.settings.max_new_tokens, context - self.prompter.length(Prompt(problem), context))

    def ids_of(self, request: Grade) -> Supplied:
        """The supplied text as the model would have written it, as far as a response may go."""
        return supplied_ids(self.prompter, request, self.end_token, self._room(request.prompt))

    def _sample(self, request: Sample, visit: Visit, seed: int) -> Service[Group]:
        prompt = yield from self._as_shown(request.prompt, visit)
        count = request.count or self.settings.group_size
        if prompt != request.prompt:
            # Sampling the bare prompt again would be a re-roll, credited to a hint that was never shown.
            earlier = _earlier_group(visit, request, prompt, count)
            if earlier:
                return earlier

        strings = request.stop_strings
        job = Job(
            prompt=self.prompter.tokens(prompt),
            count=count,
            max_new_tokens=self._checked_room(prompt, request.max_new_tokens),
            temperature=self.settings.temperature,
            seed=seed,
            bare_prompt=self.prompter.tokens(prompt.bare),
            step=visit.context.step,
            stop_strings=None if strings is None else StopStrings(strings, self.prompter.tokenizer.decode),
        )
        toolkit = self.toolkits.get(prompt.problem.source)
        if toolkit:
            rollouts = yield from self._episodes(toolkit, prompt, job, visit)
        else:
            rollouts = yield from self._responses(prompt, job, visit)

        tally = visit.context.tally
        tally.add("tokens/sampled", sum(rollout.length for rollout in rollouts))
        first = rollouts[0]
        tally.average("prompt/length", len(self.prompter.tokens(first.as_read(prompt.bare)) if toolkit else job.bare))
        return Group(tuple(rollouts), spare_cut_off=self.settings.spare_cut_off_groups)

    def _responses(self, prompt: Prompt, job: Job, visit: Visit) -> Service[list[Rollout]]:
        is_graded = not self.grader.of(prompt.problem).judge
        completions: list[Completion] = yield OnDevices(self.sampler, job, is_graded)
        decode = self.prompter.tokenizer.decode
        texts = [self.sampler.text_of(completion, decode, job.stop_strings) for completion in completions]
        started = self.prompter.response_so_far(prompt) if prompt.start.tokens else ()
        responses = []
        for text, completion in zip(texts, completions, strict=True):
            whole = self.prompter.whole_turn(prompt, completion.written, text)
            only_thought = self.prompter.chat.thought_frame.never_closed_in(whole)
            tokens = [*started, *completion.tokens]
            responses.append(Response(whole, not completion.finished, tokens, only_thought=only_thought))
        verdicts = yield from grading(self.grader, prompt.problem, responses, visit.context)

        forced = self.prompter.forced(prompt)
        rollouts = []
        for completion, text, response, verdict in zip(completions, texts, responses, verdicts, strict=True):
            draft = Draft.of(completion, self.sampler.stop_string_of(completion, decode, job.stop_strings))
            said = response.text if prompt.start.tokens else text
            episode = _chat_after(prompt.start, [Message("assistant", said)], [range(len(draft.tokens))], forced)
            rollouts.append(draft.rollout(prompt, said, verdict, forced=forced, episode=episode))
        return rollouts

    def _episodes(self, toolkit: Toolkit, prompt: Prompt, job: Job, visit: Visit) -> Service[list[Rollout]]:
        """A group's episodes. Each goes at its own pace, and they are graded together."""
        jobs = [replace(job, count=1, seed=derive_seed(job.seed, row)) for row in range(job.count)]
        plays = [EpisodeRunner(self.sampler, self.prompter, toolkit, prompt, one) for one in jobs]
        # All of a visit's environments get one seed, so that its rollouts and its retries face the same task.
        environment_seed = derive_seed(visit.seed, "environment") % 2**31
        try:
            responses: list[Response] = yield Together([play.run(environment_seed) for play in plays])
            sound = [response for play, response in zip(plays, responses, strict=True) if not play.fault]
            verdicts = iter((yield from grading(self.grader, prompt.problem, sound, visit.context)) if sound else ())
        finally:
            for play in plays:
                play.close()

        if prompt.start.episode:
            visit.context.tally.add("branches/replayed", len(plays))
            visit.context.tally.add("branches/dropped", sum(play.fault == REPLAY_DIFFERS for play in plays))
        forced = self.prompter.forced(prompt)
        rollouts = []
        for play, response in zip(plays, responses, strict=True):
            verdict = Verdict(Outcome.CHECKER_ERROR, detail=play.fault) if play.fault else next(verdicts)
            text = self.prompter.tokenizer.decode(response.tokens)
            rollouts.append(play.draft.rollout(prompt, text, verdict, episode=response.episode, forced=forced))
        return rollouts

    def _as_shown(self, prompt: Prompt, visit: Visit) -> Service[Prompt]:
        """The prompt, or the bare one if its help is refused."""
        if not (prompt.help or prompt.start.tokens):
            return prompt
        self._check_ids(prompt.start.tokens)
        supplied = self.prompter.tokenizer.decode(prompt.start.tokens) if prompt.start.is_supplied else ""
        shown = "\n".join(filter(None, [supplied, prompt.help]))
        leak = (yield from self.hint_service.find_leak(shown, visit, prompt.problem)) if shown else ""
        refused = refusal(prompt, leak, visit.context)
        if not refused:
            return prompt
        visit.context.tally.add(refused)
        return prompt.bare

    def _check_ids(self, tokens: Sequence[int]) -> None:
        vocabulary = self.sampler.engine.model.spec.vocab
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise HintRLError(f"The token ids of a branch must lie between 0 and {vocabulary - 1}.")

    def _grade(self, request: Grade, visit: Visit) -> Service[Rollout]:
        prompt = request.prompt
        tokens, loss_mask, is_cut, spans = self.ids_of(request)
        forced = self.prompter.forced(prompt)
        if isinstance(request.text, str):
            text = self.prompter.tokenizer.decode(tokens) if is_cut else request.text
            graded_text = self.prompter.whole_turn(prompt, tokens, text)
            episode = _chat_after(prompt.start, [Message("assistant", graded_text)], spans, forced)
        else:
            text = self.prompter.tokenizer.decode(tokens)
            graded_text = request.text[-1].content
            episode = prompt.start.followed_by(Episode(messages=request.text, spans=spans), forced)

        verdict = Verdict(Outcome.UNGRADED)
        if self.grader.can_judge_text(prompt.problem):
            response = Response(graded_text, is_cut, tokens)
            (verdict,) = yield from grading(self.grader, prompt.problem, [response], visit.context)
        return Rollout(
            sampled_under=prompt,
            trained_under=prompt,
            text=text,
            tokens=tokens,
            log_probs=None,
            verdict=verdict,
            reward=verdict.reward,
            loss_mask=() if all(loss_mask) else loss_mask,
            ended_by=Ending.LENGTH if is_cut else Ending.STOP_TOKEN,
            episode=episode,
            forced=forced,
        )

    def _write(self, request: Write, visit: Visit, seed: int) -> Service[Group]:
        tally = visit.context.tally
        prompt = Prompt(visit.problem, message=request.message)
        tokens = self.prompter.tokens(prompt)
        room = self.sampler.engine.model.spec.context - len(tokens)
        if room < 1 or len(tokens) > self.hint_service.settings.max_prompt_tokens:
            tally.add("writer/too_long")
            return Group(())

        job = Job(
            prompt=tokens,
            count=request.count or self.settings.group_size,
            max_new_tokens=min(request.max_new_tokens or self.settings.max_new_tokens, room),
            temperature=request.temperature or self.settings.temperature,
            seed=seed,
            step=visit.context.step,
        )
        completions: list[Completion] = yield OnDevices(self.sampler, job)
        decode = self.prompter.tokenizer.decode
        replies = []
        for completion in completions:
            draft = Draft.of(completion, self.sampler.stop_string_of(completion, decode))
            verdict = Verdict(Outcome.NO_ANSWER if completion.finished else Outcome.CUT_OFF)
            reply = draft.rollout(prompt, self.sampler.text_of(completion, decode), verdict)
            replies.append(replace(reply, temperature=request.temperature))
            tally.add("tokens/sampled", reply.length)
        return Group(tuple(replies))

    def _score(self, request: Score, visit: Visit) -> Service[tuple[float, ...]]:
        rollout = request.rollout
        prompt = self.prompter.tokens(rollout.as_read(rollout.after(request.prompt)))
        context = self.sampler.engine.model.spec.context
        if len(prompt) + len(rollout.tokens) > context:
            raise HintRLError(
                f"A Score's prompt and rollout pass the model's context of {context} tokens. Check context.fits."
            )
        job = ScoringJob(Passage(prompt, rollout.tokens, temperature=rollout.temperature), visit.context.step)
        log_probs = yield OnDevices(self.scoring, job)
        visit.context.tally.add("tokens/scored", len(rollout.tokens))
        return tuple(log_probs.tolist())

    def _ask_policy(self, request: Ask, visit: Visit, seed: int) -> Service[str]:
        policy = ModelTeacher(self.sampler, self.prompter, self.hint_service.settings.max_prompt_tokens)
        reply = yield from self.hint_service.ask(policy.reply, request, visit, seed)
        tally = visit.context.tally
        tally.add("tokens/sampled", reply.reply_tokens)
        tally.add("ask/calls")
        tally.add("ask/failures", int(bool(reply.failure)))
        tally.add("ask/shortened", int(reply.shortened))
        return "" if reply.failure else reply.text

    def _room(self, prompt: Prompt, cap: int | None = None) -> int:
        """How many tokens a response may have. A forced start counts toward the cap."""
        return (cap or self.settings.max_new_tokens) - len(self.prompter.response_so_far(prompt))

    def _checked_room(self, prompt: Prompt, cap: int | None) -> int:
        """The room under a request's own cap, which the config's checks have not seen."""
        room = self._room(prompt, cap)
        context = self.sampler.engine.model.spec.context
        longest_prompt = self.prompter.settings.max_tokens
        if cap and longest_prompt + cap > context:
            raise HintRLError(
                f"prompt.max_tokens ({longest_prompt}) + a Sample's max_new_tokens ({cap}) is more than the model's "
                f"context of {context} tokens."
            )
        if cap and room < 1:
            raise HintRLError(f"A Sample's max_new_tokens ({cap}) is used up by its prefix or its start.")
        return room


def _chat_after(start: Start, said: Sequence[Message], spans: Sequence[range], forced: Forced) -> Episode | None:
    """The episode of a single response, which has one only if it goes on from a supplied chat."""
    return start.episode and start.followed_by(Episode(messages=tuple(said), spans=tuple(spans)), forced)


def _earlier_group(visit: Visit, request: Sample, prompt: Prompt, count: int) -> Group | None:
    """One that the visit has already sampled under `prompt`, in the way that the request asks for."""
    for earlier, group in visit.exchanges:
        if not isinstance(earlier, Sample):
            continue
        same_ends = earlier.stop_strings == request.stop_strings and earlier.max_new_tokens == request.max_new_tokens
        if same_ends and group.rollouts[0].sampled_under == prompt and len(group.rollouts) == count:
            return group
    return None


def unanswered(problem: Problem, count: int) -> Group:
    """The group of a problem whose prompt leaves no room: responses that were cut off before their first token."""
    bare = Prompt(problem)
    verdict = Verdict(Outcome.CUT_OFF, detail="the prompt leaves no room for a response")
    return Group((Rollout(bare, bare, "", (), (), verdict, 0.0, ended_by=Ending.LENGTH),) * count)
