"""`hintrl chat`"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from hintrl.commands.flags import Flag, KeyFlags
from hintrl.config import resolve_config
from hintrl.errors import HintRLError
from hintrl.keys import DEFAULTS, has_role
from hintrl.library import Model, load_model
from hintrl.messages import Message
from hintrl.parallel import hosts
from hintrl.planning.run_spec import model_overrides
from hintrl.records import Ending, Problem, Prompt, Rollout
from hintrl.support import storage
from hintrl.support.logs import activity, log, no_status, show_logs
from hintrl.support.options import Role
from hintrl.training.state import TrainState
from hintrl.workdir.models import open_model

MOST_PROMPT_TOKENS = 8192
_KEY_FLAGS = KeyFlags(temperature="eval.temperature", max_new_tokens="rollout.max_new_tokens", seed="seed")
_CONTROLS = dict.fromkeys([*range(9), *range(11, 32), *range(127, 160)], "\N{REPLACEMENT CHARACTER}")


@dataclass(frozen=True)
class Answer:
    """What `chat` returns. Printed, it is the model's text, under headings if there was a hint."""

    bare: Rollout
    hinted: Rollout | None = None

    def __str__(self) -> str:
        if not self.hinted:
            return _as_shown(self.bare)
        return f"--- without the hint\n{_as_shown(self.bare)}\n\n--- with the hint\n{_as_shown(self.hinted)}"


@hosts.command
def chat(
    model: Annotated[
        storage.Name, Flag("a hub id, a folder, or a workdir as DIR[@STEP|@best]", "MODEL", positional=True)
    ],
    question: Annotated[
        str | None, Flag("without one, it is interactive", "QUESTION", positional=True, nargs="?")
    ] = None,
    hint: Annotated[str, Flag("also show the answer with this hint", "TEXT")] = "",
    overrides: Annotated[Mapping[str, Any] | None, _KEY_FLAGS] = None,
) -> Answer | None:
    """The model's answer to a question, in the wording that it was trained with. It is greedy by default.

    Without a question, each line of the input is one turn of a chat, and the answers are printed.
    """
    show_logs()
    if question is not None and not question.strip():
        raise HintRLError("The question is empty. Leave it out for an interactive chat.")
    loaded, state = load_model("base", _keys_for(os.fspath(model), dict(overrides or {})), trainable=False)
    if loaded.config.prompt.instruction:
        log.info("As in its training, each question is followed by: %s", loaded.config.prompt.instruction)
    if question:
        return _answer(loaded, state, Problem.of_text(question), hint)

    history: list[Message] = []
    with no_status():
        for line in _lines():
            if line == "/new":
                history = []
                continue
            try:
                answer = _answer(loaded, state, Problem.of_text(line, history), hint)
            except HintRLError as error:
                if not sys.stdin.isatty():
                    raise
                log.warning("%s", error)
                continue
            print(answer, flush=True)
            history += [Message("user", line), *_turns_of(answer.bare)]
    return None


def _keys_for(name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The config keys of a chat: the model's own wording and tools, nothing that grades, and room for a long chat."""
    asked = resolve_config("base", overrides)
    for key in overrides:
        is_read = has_role(key, Role.SAMPLING | Role.EXPORTED) or key.startswith(("mesh.", "task.", "rollout.top_"))
        if key.startswith(("reward.", "data.")) or not (is_read or key in _KEY_FLAGS.values()):
            raise HintRLError(f"{key} has no effect on a chat.")
    source = open_model(name, *model_overrides(asked))
    trained_with = {key: x for key, x in source.settings.items() if key.startswith(("prompt.", "rollout.", "task."))}
    keys = {"model.dtype": "auto", "prompt.instruction": "", **trained_with}

    context = source.spec.context
    cap = keys.get("rollout.max_new_tokens", min(DEFAULTS["rollout.max_new_tokens"], context // 2))
    if "rollout.max_new_tokens" in overrides:
        cap = asked.rollout.max_new_tokens
    keys["rollout.max_new_tokens"] = cap
    keys["prompt.max_tokens"] = max(min(context - cap, MOST_PROMPT_TOKENS), 1)
    return {**keys, **overrides, "model.path": name, "rollout.slots": 2, "leaks.drop": False}


def _answer(model: Model, state: TrainState, problem: Problem, hint: str) -> Answer:
    prompts = [Prompt(problem), Prompt(problem, hint)] if hint else [Prompt(problem)]
    length = len(model.encode(prompts[-1]))
    room = model.config.prompt.max_tokens
    if length > room:
        advice = "Type /new to start again." if problem.history else "Shorten it, or lower --max_new_tokens."
        raise HintRLError(f"The prompt has {length} tokens, and there is room for {room}. {advice}")
    with activity("Answering"):
        groups = model.sample(state, prompts, count=1, temperature=model.config.eval.temperature)
    rollouts = [group.rollouts[0] for group in groups]
    for rollout in rollouts:
        if rollout.ended_by is Ending.FAULT:
            raise HintRLError(f"The episode could not be played: {rollout.verdict.detail}.")
        if rollout.ended_by is Ending.LENGTH:
            log.warning("An answer was cut off. Raise --max_new_tokens (%d).", model.config.rollout.max_new_tokens)
    return Answer(*rollouts)


def _lines() -> Iterator[str]:
    """The user's turns, until the input ends."""
    at_keyboard = sys.stdin.isatty()
    if at_keyboard:
        log.info("Type a question. /new starts another chat, and Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if at_keyboard else "").strip()
        except EOFError:
            return
        if line:
            yield line


def _turns_of(rollout: Rollout) -> Sequence[Message]:
    return rollout.episode.messages if rollout.episode else [Message("assistant", rollout.text)]


def _as_shown(rollout: Rollout) -> str:
    """Its text, without the control characters by which it could command a terminal."""
    return (rollout.episode.as_text() if rollout.episode else rollout.text).translate(_CONTROLS)
