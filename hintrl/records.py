"""The plain values that pass between the layers: problems, prompts, verdicts, rollouts and groups."""

from __future__ import annotations

import enum
import hashlib
import itertools
import math
import operator
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hintrl import branches
from hintrl.branches import Forced, Origin, Start
from hintrl.errors import HintRLError
from hintrl.messages import Episode, Message

T = TypeVar("T")
MOST_REWARD = 1e15  # its square, summed over a group, must not overflow

# Scaf-GRPO's tiers of hints, weakest first, and their columns.
TIER_COLUMNS = {
    "knowledge": "knowledge_components_parts",
    "planning": "planning_skeleton_parts",
    "solution": "solution_breakdown_parts",
}


@dataclass(frozen=True)
class CodeTests:
    kind: str  # script or unittest, which run `source`; stdin or call, which compare `cases`
    source: str = ""
    preamble: str = ""  # runs before the response's code
    entry_point: str = ""
    cases: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # (input, expected output)


class GymScorer(NamedTuple):
    """Names the reasoning-gym generator that judges a problem."""

    generator: str
    options: str  # a JSON object


@dataclass(frozen=True)
class Problem:
    id: str
    question: str
    answer: str
    solution: str | None = None
    hints: tuple[str, ...] = ()  # weakest first
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # the row as it was read
    levels: tuple[str, ...] = ()  # SAGE's: a nudge, the technique, a skeleton
    tiers: tuple[tuple[str, tuple[str, ...]], ...] = ()  # Scaf-GRPO's, as (name, chunks)
    choices: tuple[tuple[str, str], ...] = ()  # (label, text); the question lists them, and the answer is a label
    tests: CodeTests | None = None  # a code problem has these in place of an answer
    kind: str = field(default="", compare=False)  # "maths" or "text" says how the answer is compared; else it decides
    history: tuple[Message, ...] = ()  # the turns before the question, with any system message
    replies: tuple[Message, ...] = ()  # of a supervised chat, the turns after the question
    tools: tuple[str, ...] = ()  # the JSON schemas that its row lists
    aliases: tuple[str, ...] = ()  # further answers, each of which is right by itself
    scorer: GymScorer | None = None
    source: str = ""  # its name in the config's mix
    is_fresh: bool = False  # it was generated, and will not come again
    is_graded: bool = True  # False for a question that was given as plain text, and so has no row

    @classmethod
    def of_text(cls, question: str, history: Sequence[Message] = ()) -> Problem:
        """A question that has no row, and so is not graded."""
        name = textwrap.shorten(question, 40, placeholder="...")
        return cls(name, question, "", columns={"question": question}, history=tuple(history), is_graded=False)

    @property
    def has_gold(self) -> bool:
        """Whether the built-in graders can judge a response to it."""
        return bool(self.answer or self.tests or self.scorer)

    @property
    def asked(self) -> str:
        """The question, after any system message of its own."""
        return "\n".join([*(message.content for message in self.history if message.role == "system"), self.question])

    def with_each_answer(self) -> list[Problem]:
        """The problem once for its answer, and once for each alias."""
        if not self.aliases:
            return [self]
        return [replace(self, answer=answer, aliases=()) for answer in (self.answer, *self.aliases)]


@dataclass(frozen=True)
class Prompt:
    """What the model is given: the question and its `hint`, a branch's `start` and its own hint, and then `prefix`.

    The last two are a forced start of the response, which takes no loss.
    """

    problem: Problem
    hint: str | None = None
    prefix: str = ""
    message: str | None = None  # of a `Write`: the model reads this alone, in place of the question
    begins_replies: bool = False  # the problem's own replies follow it, and are written as the template writes a chat
    start: Start = field(default=Start(), repr=False)

    def __post_init__(self) -> None:
        given = self.problem, self.hint, self.prefix
        if not all(map(isinstance, given, (Problem, str | None, str))):
            found = ", ".join(type(value).__name__ for value in given)
            raise HintRLError(f"A Prompt takes a Problem, with a hint and a prefix as text. It got {found}.")

    def with_hint(self, hint: str) -> Prompt:
        """The prompt with a hint beside its question or, if it is a branch, at its cut.

        An empty hint adds no text, but is treated as a hint in every other way. Controls use that.
        """
        if self.start.tokens and isinstance(hint, str):
            return replace(self, start=replace(self.start, hint=hint))
        return replace(self, hint=hint)

    def with_prefix(self, prefix: str) -> Prompt:
        return replace(self, prefix=prefix)

    def branch(self, rollout: Rollout | Sequence[int], tokens: int | None = None, turns: int | None = None) -> Prompt:
        """The prompt that goes on from a rollout's first so many `tokens`, or from its first so many `turns`.

        The rollout's own forced start is kept, and its hints are not. Plain token ids are all kept, as one turn.
        """
        if self.prefix or self.start.tokens:
            raise HintRLError("This prompt has a forced start already. Branch from one without, and add to that.")
        if isinstance(rollout, Rollout):
            return replace(self, start=branches.start_of(rollout, tokens, turns))
        if isinstance(rollout, str | Group) or turns is not None:
            raise HintRLError("branch takes one Rollout, or token ids. For text, use with_prefix, or Grade it first.")
        ids = tuple(map(operator.index, rollout[:tokens]))
        return replace(self, start=Start(ids, (True,) * len(ids)))

    def without_hints(self) -> Prompt:
        return replace(self, hint=None, start=replace(self.start, hint=None))

    def opened_by(self, opening: str) -> Prompt:
        """The prompt once an environment has added this text to its question."""
        if not opening:
            return self
        return replace(self, problem=replace(self.problem, question=self.problem.question + opening))

    @property
    def bare(self) -> Prompt:
        return Prompt(self.problem)

    @property
    def hints(self) -> list[str]:
        """Its hints that have text: the one beside the question, and the one at a cut."""
        return list(filter(None, (self.hint, self.start.hint)))

    @property
    def help(self) -> str:
        """All the text that it adds to the question."""
        return "\n".join(filter(None, (*self.hints, self.prefix)))

    @property
    def hinted(self) -> bool:
        """Whether the model is helped, by a hint or by a forced start."""
        has_hint = self.hint is not None or self.start.hint is not None
        return has_hint or bool(self.prefix) or (self.start.is_forced and bool(self.start.tokens))


class Award(NamedTuple):
    """What one reward function, or a judge, made of one response."""

    value: float | None = None
    feedback: str = ""
    fault: str = ""


class Response(NamedTuple):
    """What a grader is given."""

    text: str
    cut_off: bool = False
    tokens: Sequence[int] = ()
    episode: Episode | None = None
    environment: Any = None  # as the episode left it
    environment_score: float | None = None  # from its get_reward, if it has one; NaN if that gave nothing
    only_thought: bool = False  # the prompt opened a thought, which the text never closes
    judged: Award | None = None  # by reward.judge


class Ending(enum.StrEnum):
    """What ended a rollout."""

    STOP_TOKEN = "stop_token"
    STOP_STRING = "stop_string"
    LENGTH = "length"
    TURNS = "turns"  # an episode had had its last turn
    FAULT = "fault"  # its environment failed


class Outcome(enum.StrEnum):
    CORRECT = "correct"
    WRONG = "wrong"
    NO_ANSWER = "no_answer"
    CUT_OFF = "cut_off"
    TIMED_OUT = "timed_out"
    CHECKER_ERROR = "checker_error"
    UNGRADED = "ungraded"  # supplied text that nothing can judge, such as a supervised chat


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    extracted: str | None = None  # the answer that the grader found
    detail: str = ""  # what went wrong, if anything did
    score: float | None = None  # a reward other than the usual 1 or 0
    feedback: str = ""  # what a student could learn from, such as the tests that failed
    scores: tuple[tuple[str, float], ...] = ()  # of each reward function, where there are several

    @property
    def correct(self) -> bool:
        return self.outcome is Outcome.CORRECT

    @property
    def reward(self) -> float:
        return float(self.correct) if self.score is None else self.score

    def as_dict(self) -> dict[str, Any]:
        """The verdict as it is printed and stored. It has a reward and feedback only where the grader gave them."""
        given = {"reward": self.score, "feedback": self.feedback or None}
        always = {"correct": self.correct, "outcome": str(self.outcome), "extracted": self.extracted}
        return {**always, "detail": self.detail, **{key: x for key, x in given.items() if x is not None}}


@dataclass(frozen=True)
class Rollout:
    """One response. Its tokens are the sampled ones: they are never decoded and encoded again."""

    sampled_under: Prompt
    trained_under: Prompt
    text: str
    tokens: tuple[int, ...]
    log_probs: tuple[float, ...] | None  # the sampler's; None for text that was supplied
    verdict: Verdict
    reward: float
    entropy: float = 0.0  # the mean over its tokens, in nats
    off_policy: bool = False
    advantages: tuple[float, ...] | None = None  # of each token, where the method sets them
    weight_steps: tuple[int, ...] = ()  # for each token, how many steps the weights that sampled it had had
    data: Mapping[str, tuple[float, ...]] = field(default_factory=dict, hash=False, repr=False)  # for a loss to read
    other_temperature: bool = False  # than the update's, which therefore rescores it
    supervised: bool = False
    guide_prompt: Prompt | None = None  # that it is taught under
    loss_mask: tuple[bool, ...] = ()  # for each token, whether it takes a loss or is only context; empty if all do
    ended_by: Ending = Ending.STOP_TOKEN
    stop_string: str = ""  # the one that ended it
    episode: Episode | None = None  # its turns, where the task has tools or an environment
    entropies: tuple[float, ...] = field(default=(), repr=False)  # the sampler's, for each token
    temperature: float | None = None  # of a `Write`, which is trained at the one that it was sampled at
    forced: Forced = field(default=Forced(), repr=False)  # by the prompt that it was sampled under
    origin: Origin | None = field(default=None, repr=False, compare=False)  # of one turn, or with a trained start
    # The experts that the sampler chose for each token of its prompt and of its own, but the last.
    routes: np.ndarray | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if MOST_REWARD < abs(self.reward) < math.inf:
            raise HintRLError(
                f"Problem {self.sampled_under.problem.id} got a reward of {self.reward:g}. Advantages are computed in "
                f"float32, which takes rewards of up to {MOST_REWARD:g} in size. Scale the reward down."
            )
        if self.loss_mask and len(self.loss_mask) != len(self.tokens):
            raise HintRLError(f"A rollout has {len(self.tokens)} tokens, and a loss mask of {len(self.loss_mask)}.")

    @property
    def length(self) -> int:
        """How many of its tokens take a loss."""
        return len(self.where_trained(self.tokens))

    def where_trained(self, by_token: Sequence[T]) -> Sequence[T]:
        """The entries of the tokens that take a loss."""
        return tuple(itertools.compress(by_token, self.loss_mask)) if self.loss_mask else by_token

    def as_read(self, prompt: Prompt) -> Prompt:
        """One of its prompts as the model reads it, which is with its environment's opening."""
        return prompt.opened_by(self.episode.opening) if self.episode else prompt

    def after(self, prompt: Prompt) -> Prompt:
        """`prompt`, with the forced start that these tokens go on from, unless it has one of its own."""
        own = self.trained_under
        start = prompt.start if prompt.start.tokens else replace(own.start, hint=None)
        return replace(prompt, prefix=prompt.prefix or own.prefix, start=start)

    def turn(self, index: int) -> Rollout:
        """One of its turns, counted from 0, as a rollout of its own. Its prompt is the episode before that turn."""
        return branches.turn_of(self, index)

    @property
    def is_written(self) -> bool:
        """Whether it is a reply to a `Write`, and no attempt at the problem."""
        return self.sampled_under.message is not None

    @property
    def takes_ratio(self) -> bool:
        return not (self.off_policy or self.supervised)

    def is_stale_at(self, step: int) -> bool:
        """Whether a token that takes a loss was sampled by weights that had had fewer steps."""
        steps = self.where_trained(self.weight_steps)
        return bool(steps) and steps[0] < step

    @property
    def outcome(self) -> Outcome:
        return self.verdict.outcome

    @property
    def correct(self) -> bool:
        return self.verdict.correct

    @property
    def judged(self) -> bool:
        """Whether it has a verdict. A checker's own error says nothing about the response."""
        return self.outcome not in (Outcome.CHECKER_ERROR, Outcome.UNGRADED)

    @property
    def supplied(self) -> bool:
        return self.log_probs is None

    @property
    def feedback(self) -> str:
        """The grader's, if it gave any."""
        return self.verdict.feedback

    def with_reward(self, reward: float) -> Rollout:
        """Shapes the reward. Correctness, and so collapse, stays as it was."""
        return replace(self, reward=reward)

    def with_advantages(self, advantages: float | Sequence[float]) -> Rollout:
        """One number, or one for each token, in place of what it would earn. Its reward still counts for the others."""
        return replace(self, advantages=self._per_token("with_advantages", advantages))

    def with_data(self, **data: float | Sequence[float]) -> Rollout:
        """Attaches one number, or one for each token, under each name. A loss reads it as `group.data[NAME]`."""
        return replace(self, data={**self.data, **{name: self._per_token("with_data", x) for name, x in data.items()}})

    def as_off_policy(self) -> Rollout:
        """A copy that takes the shaped loss, which needs no old log-probs, in place of the clipped ratio."""
        return replace(self, off_policy=True)

    def as_supervised(self) -> Rollout:
        """Its loss is -log p, whatever its verdict. It takes no part in the others' advantages."""
        return replace(self, supervised=True)

    def taught_under(self, prompt: Prompt) -> Rollout:
        """The config's `loss.teacher` scores its tokens under `prompt`, and its loss gains their divergence."""
        if not isinstance(prompt, Prompt):
            raise HintRLError(f"taught_under takes a Prompt, not {type(prompt).__name__}.")
        told = self.after(prompt)
        if (told.prefix, told.start.tokens) != (self.trained_under.prefix, self.trained_under.start.tokens):
            raise HintRLError("taught_under takes a Prompt with the prefix and the start that the rollout has.")
        return replace(self, guide_prompt=told)

    def _per_token(self, taker: str, given: float | Sequence[float]) -> tuple[float, ...]:
        values = np.asarray(given, float)
        if values.shape not in ((), (len(self.tokens),)) or not np.isfinite(values).all():
            raise HintRLError(
                f"{taker} takes one finite number, or one for each of the rollout's {len(self.tokens)} tokens. "
                f"It got {values.size}, of which {np.isfinite(values).sum()} are finite."
            )
        return tuple(np.broadcast_to(values, len(self.tokens)).tolist())


class Passage(NamedTuple):
    """The token ids of a response, and of the prompt that it is to be scored under."""

    prompt: tuple[int, ...]
    response: Any
    cell: int = 0  # its tokens' scores go to a flat table, from here on
    guide_prompt: tuple[int, ...] = ()  # if it is taught
    temperature: float | None = None  # unset, it is the policy's
    routes: Any = None  # to replay, for each token but the last
    variant: bytes = b""  # a digest of the prompt's routes

    def with_routes(self, routes: np.ndarray | None) -> Passage:
        if routes is None:
            return self
        digest = hashlib.blake2b(routes[: len(self.prompt) - 1].tobytes(), digest_size=16).digest()
        return self._replace(routes=routes, variant=digest)

    @property
    def opening(self) -> tuple[tuple[int, ...], bytes]:
        """Equal for passages that can share their prompt in a buffer."""
        return self.prompt, self.variant

    @property
    def tokens(self) -> int:
        """The places that it takes in a buffer. The response's last token is no input, and so takes none."""
        return max(len(self.prompt), len(self.guide_prompt)) - 1 + len(self.response)


def chance_of_mixed(accuracy: float, group_size: int) -> float:
    """1 - p^G - (1 - p)^G: the chance that a group has both correct and wrong rollouts, and so a gradient."""
    return 1 - accuracy**group_size - (1 - accuracy) ** group_size


def collapses(correct_G: Any, counted_G: Any, cut_off_G: Any, spare_cut_off: Any) -> Any:
    """Whether a group has counted rollouts and none correct, for numpy's and JAX's arrays alike, over the last axis."""
    all_failed = counted_G.any(-1) & ~(correct_G & counted_G).any(-1)
    all_cut_off = (cut_off_G | ~counted_G).all(-1)
    return all_failed & ~(all_cut_off & spare_cut_off)


@dataclass(frozen=True)
class Group:
    """Rollouts of one problem that are compared with each other.

    `collapsed`: some have a verdict, and none is correct. Unless it is given, it follows from the rollouts.
    """

    rollouts: tuple[Rollout, ...]
    collapsed: bool = None  # type: ignore[assignment]
    spare_cut_off: bool = False  # it does not count as collapsed if every rollout was cut off

    def __post_init__(self) -> None:
        object.__setattr__(self, "rollouts", tuple(self.rollouts))
        if strays := [type(rollout).__name__ for rollout in self.rollouts if not isinstance(rollout, Rollout)]:
            raise HintRLError(f"A Group holds rollouts, not {strays[0]}.")
        if self.collapsed is None:
            correct_G = np.array([rollout.correct for rollout in self.rollouts], bool)
            judged_G = np.array([rollout.judged for rollout in self.rollouts], bool)
            cut_off_G = np.array([rollout.outcome is Outcome.CUT_OFF for rollout in self.rollouts], bool)
            object.__setattr__(self, "collapsed", bool(collapses(correct_G, judged_G, cut_off_G, self.spare_cut_off)))

    def trained_under(self, prompt: Prompt, train_start: bool = False) -> Group:
        """The same rollouts, to be trained under `prompt`, with its hints in place of their own.

        Each keeps its forced start, which is only context unless `train_start` makes it a part of the response.
        """
        if not isinstance(prompt, Prompt):
            raise HintRLError(f"trained_under takes a Prompt, not {type(prompt).__name__}.")
        rollouts = [replace(rollout, trained_under=rollout.after(prompt)) for rollout in self.rollouts]
        return self.with_rollouts(map(branches.with_start_trained, rollouts) if train_start else rollouts)

    def taught_under(self, prompt: Prompt) -> Group:
        return self.with_rollouts(rollout.taught_under(prompt) for rollout in self.rollouts)

    def with_rollouts(self, rollouts: Iterable[Rollout]) -> Group:
        return Group(tuple(rollouts), spare_cut_off=self.spare_cut_off)

    @property
    def accuracy(self) -> float:
        """The share correct among the rollouts that have a verdict."""
        judged = [rollout.correct for rollout in self.rollouts if rollout.judged]
        return sum(judged) / max(len(judged), 1)

    @property
    def mixed(self) -> bool:
        """Some rollouts are correct and some are not."""
        return 0 < self.accuracy < 1

    @property
    def hinted(self) -> bool:
        return any(rollout.sampled_under.hinted for rollout in self.rollouts)
