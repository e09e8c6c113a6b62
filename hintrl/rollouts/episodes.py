"""Plays one episode: the model takes a turn, its world reacts, and so on until one of them is done."""

import sys
from dataclasses import replace

from hintrl.messages import CallOutcome, Episode, Message
from hintrl.records import Ending, Prompt, Response
from hintrl.rollouts.drafts import Draft
from hintrl.rollouts.environment import EnvironmentFault, World
from hintrl.rollouts.toolkit import Toolkit
from hintrl.rollouts.waits import OnDevices, Service
from hintrl.sampling.jobs import Completion, Job
from hintrl.sampling.sampler import Sampler
from hintrl.support.seeding import derive_seed
from hintrl.text.calls import Turn
from hintrl.text.prompts import Prompter

REPLAY_DIFFERS = "its branch was dropped: the environment gave other results when the earlier turns were replayed"


class EpisodeRunner:
    """Plays one episode.

    `job` is that of a single response to `prompt`. Its limit holds for the whole episode, with all its results.
    If the prompt is a branch, the turns of its start are replayed first.
    """

    def __init__(self, sampler: Sampler, prompter: Prompter, toolkit: Toolkit, prompt: Prompt, job: Job) -> None:
        self.draft = Draft()
        self.fault = ""  # of the environment, which leaves the episode without a verdict
        self._sampler = sampler
        self._prompter = prompter
        self._max_turns = toolkit.settings.max_turns
        self._prompt = prompt
        self._start = prompt.start
        self._job = job
        self._world = World(toolkit)
        self._opening = ""
        self._messages: list[Message] = []
        self._call_outcomes: list[CallOutcome] = []
        self._spans: list[range] = []

    def run(self, environment_seed: int) -> Service[Response]:
        """The whole episode, as a grader is given it."""
        score = None
        world = self._world
        earlier = self._start.episode
        seed = environment_seed if not earlier or earlier.seed is None else earlier.seed
        try:
            self._opening = yield from world.open(self._prompt.problem.columns, seed)
            if earlier:
                yield from self._restore(earlier)
            yield from self._take_turns(self._first_job())
            score = yield from world.score()
        except EnvironmentFault as fault:
            self.fault = str(fault)
            self.draft.ended_by = Ending.FAULT

        played = Episode(self._opening, tuple(self._messages), tuple(self._call_outcomes), seed, tuple(self._spans))
        episode = self._start.followed_by(played, self._prompter.forced(self._prompt))
        tokens = self.draft.tokens
        if self._start.tokens:
            tokens = [*self._prompter.response_so_far(self._prompt), *tokens]
        cut_off = self.draft.ended_by is Ending.LENGTH
        only_thought = self._prompter.chat.thought_frame.never_closed_in(episode.last_words)
        return Response(episode.last_words, cut_off, tokens, episode, world.environment, score, only_thought)

    def close(self) -> None:
        """Gives its environment back to the pool. A reward function may read it until then."""
        self._world.close()

    def _restore(self, earlier: Episode) -> Service[None]:
        """Replays a branch's earlier turns. A supplied chat had no environment, so any opening suits it."""
        opens_alike = earlier.seed is None or earlier.opening == self._opening
        if not (opens_alike and (yield from self._world.replay(earlier))):
            raise EnvironmentFault(REPLAY_DIFFERS)

    def _first_job(self) -> Job:
        """What the opening adds beyond `prompt.max_tokens` is taken from the response."""
        if not self._opening:
            return self._job
        prompter = self._prompter
        opened = self._prompt.opened_by(self._opening)
        (limit,) = self._job.limits
        # An evaluated question may be longer than the limit, and its job allows for that already.
        most = max(prompter.settings.max_tokens, prompter.asked_length(self._prompt, sys.maxsize))
        excess = max(prompter.asked_length(opened, most + limit) - most, 0)
        if excess >= limit:
            raise EnvironmentFault(
                f"the environment's opening leaves no room to respond. Raise prompt.max_tokens ({most})"
            )
        return replace(
            self._job,
            prompt=prompter.tokens(opened),
            bare_prompt=prompter.tokens(opened.bare),
            max_new_tokens=limit - excess,
        )

    def _take_turns(self, first: Job) -> Service[None]:
        draft = self.draft
        (limit,) = first.limits
        bookmark = None
        for number in range(self._start.turns + 1, self._max_turns + 1):
            job = replace(
                first,
                prompt=(*first.prompt, *draft.tokens),
                max_new_tokens=limit - len(draft.tokens),
                seed=derive_seed(first.seed, number),
                is_turn=True,
                after=bookmark,
            )
            (completion,) = yield OnDevices(self._sampler, job)
            bookmark = completion.bookmark
            turn = self._add_turn(completion)
            if not completion.finished:
                return

            reaction = yield from self._world.react(turn)
            self._call_outcomes += reaction.call_outcomes
            if not reaction.messages:
                return
            if number == self._max_turns:
                draft.ended_by = Ending.TURNS
                return
            if not self._add_messages(reaction.messages, room=limit - len(draft.tokens)):
                draft.ended_by = Ending.LENGTH
                return

    def _add_turn(self, completion: Completion) -> Turn:
        """Appends what the model wrote, and reads it. The first turn goes on from the prompt's forced start."""
        tokenizer = self._prompter.tokenizer
        stops = self._job.stop_strings
        prompt = self._prompt.bare if self._messages else self._prompt
        self._spans.append(range(len(self.draft.tokens), len(self.draft.tokens) + len(completion.tokens)))
        stop_string = self._sampler.stop_string_of(completion, tokenizer.decode, stops)
        self.draft.add_sampled(completion, stop_string)

        text = self._sampler.text_of(completion, tokenizer.decode, stops)
        turn = Turn(self._prompter.whole_turn(prompt, completion.written, text))
        if completion.finished:
            # A call's tags may be special tokens, and its closing one a stop string.
            marked = tokenizer.decode(completion.written, keep_markers=True)
            whole = self._prompter.whole_turn(prompt, completion.written, marked, keep_markers=True)
            with_calls = self._prompter.chat.read(whole, self._prompter.tools(self._prompt.problem))
            turn = with_calls if with_calls.attempts else turn
        self._messages.append(turn.message)
        return turn

    def _add_messages(self, messages: tuple[Message, ...], room: int) -> bool:
        """Appends them, unless they would leave the model no token to answer with."""
        if self._prompter.tokenizer.fewest_tokens(message.content for message in messages) >= room:
            return False
        joint = self._prompter.chat.joint(self.draft.tokens[-1], messages)
        if len(joint) >= room:
            return False
        self.draft.add_context(joint)
        self._messages += messages
        return True
