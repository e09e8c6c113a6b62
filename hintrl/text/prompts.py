"""Renders a `Prompt` as the model's chat, and tokenises it whole."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hintrl.branches import Forced, Start
from hintrl.keys import PromptSettings
from hintrl.messages import Message
from hintrl.records import Problem, Prompt
from hintrl.text.chat import ChatFormat, TemplateRefusal, Tokens, Tools
from hintrl.text.templates import fill
from hintrl.text.tokenizer import Tokenizer

_ASKS_FOR_BOX = re.compile(r"\\boxed\{+ ?(\.\.\.|<?(your |final )*answer>?)? ?\}")


class Framing(NamedTuple):
    """What surrounds the questions of one source."""

    system: str
    instruction: str
    tools: Tools = ()


class Prompter:
    def __init__(
        self, tokenizer: Tokenizer, settings: PromptSettings, framings: Mapping[str, Framing] | None = None
    ) -> None:
        """`framings` are by source. Any other problem gets that of the source "", which by default has no tools."""
        self.tokenizer = tokenizer
        self.settings = settings
        self.chat = ChatFormat(tokenizer, settings.chat_template, settings.thinking)
        self._framings = {"": Framing(settings.system, settings.instruction), **(framings or {})}
        self._encode_chat = functools.lru_cache(maxsize=4096)(self.chat.prompt)

    def with_limit(self, max_tokens: int) -> "Prompter":
        return Prompter(self.tokenizer, replace(self.settings, max_tokens=max_tokens), self._framings)

    def tokens(self, prompt: Prompt) -> Tokens:
        """The canonical ids. Pieces tokenised apart would give other ids at their seams."""
        if prompt.message is not None:
            return self.message_tokens(prompt.message)
        problem = prompt.problem
        messages = (*self._history(problem), Message("user", self._user_text(prompt)))
        is_thoughtless = prompt.begins_replies and self.chat.thoughtless(problem.replies)[0]
        chat = self._encode_chat(messages, self.tools(problem), is_thoughtless)
        if not (prompt.prefix or prompt.start.tokens):
            return chat
        return (*chat, *prompt.start.with_forced(self.forced(prompt)).tokens)

    def forced(self, prompt: Prompt) -> Forced:
        """The ids of the hint at the prompt's cut, and of its prefix."""
        hint = self._hint_at_cut(prompt.start) if prompt.start.hint else ()
        if not prompt.prefix:
            return Forced(hint)
        text = prompt.prefix if prompt.start.open_turn else self.chat.thought_frame.beginning(prompt.prefix)
        return Forced(hint, tuple(self.tokenizer.encode_response(text)))

    def response_so_far(self, prompt: Prompt) -> Tokens:
        """The ids of the prompt's forced start, without a hint. They count as response."""
        return prompt.start.tokens + self.forced(prompt).prefix

    def whole_turn(self, prompt: Prompt, written: Sequence[int], text: str, keep_markers: bool = False) -> str:
        """A turn's text with its forced start, and no hint. `text` is that of `written`, less any stop string."""
        if not prompt.start.open_turn:
            return prompt.prefix + text
        # A cut may fall inside a character, so the ids are decoded together.
        ids = (*prompt.start.open_turn, *self.forced(prompt).prefix, *written)
        whole = self.tokenizer.decode(ids, keep_markers)
        trimmed = len(self.tokenizer.decode(written, keep_markers)) - len(text)
        return whole[: len(whole) - max(trimmed, 0)]

    def why_refused(self, problem: Problem) -> str:
        """Why the template does not take the problem's whole chat, or "" if it does."""
        if not (problem.history or problem.replies or problem.tools):
            return ""
        messages = [*self._history(problem), Message("user", problem.question), *problem.replies]
        try:
            self.chat.check(messages, self.tools(problem))
        except TemplateRefusal as refusal:
            return refusal.cause
        return ""

    def tools(self, problem: Problem) -> Tools:
        """The schemas that its prompt shows."""
        return self._framing(problem).tools or problem.tools

    def message_tokens(self, message: str) -> Tokens:
        """A request that is not a problem, so it has no system text or instruction."""
        return self._encode_chat((Message("user", self.tokenizer.protect(message)),))

    def fits(self, prompt: Prompt) -> bool:
        return self.asked_length(prompt, self.settings.max_tokens) <= self.settings.max_tokens

    def asked_length(self, prompt: Prompt, limit: int) -> int:
        """The prompt's `length` with all its hints, and without its forced start, which counts as response."""
        started = len(prompt.start.tokens)
        return self.length(prompt.with_prefix(""), limit + started) - started

    def length(self, prompt: Prompt, limit: int) -> int:
        """A prompt's tokens.

        For a text that is sure to pass `limit`, a lower bound: tokenising takes 400 bytes a character.
        """
        texts = [prompt.problem.question, prompt.help, *(message.content for message in prompt.problem.history)]
        fewest = self.tokenizer.fewest_tokens(texts)
        return fewest if fewest > limit else len(self.tokens(prompt))

    def text(self, prompt: Prompt) -> str:
        """What the model reads, for transcripts."""
        return self.tokenizer.decode(self.tokens(prompt), keep_markers=True)

    def _hint_at_cut(self, start: Start) -> Tokens:
        text = fill(self.settings.hint_within or _added_by(self.settings.hint_after), hint=start.hint)
        if not start.last_results:
            return tuple(self.tokenizer.encode(self.tokenizer.protect(text, every_added_token=True)))
        *earlier, last = start.last_results
        said = [last, Message("user", text.strip())]
        if last.role == "user":  # some templates refuse two of the user's turns in a row
            said = [replace(last, content=last.content + text.rstrip())]
        return self.chat.joint(start.before_hint[-1], [*earlier, *said])

    def _framing(self, problem: Problem) -> Framing:
        return self._framings.get(problem.source, self._framings[""])

    def _history(self, problem: Problem) -> tuple[Message, ...]:
        """The turns before the question. The config's system message replaces the row's."""
        system = self._framing(problem).system
        if system:
            return (Message("system", system), *(message for message in problem.history if message.role != "system"))
        protect = self.tokenizer.protect
        return tuple(Message("system", protect(x.content)) if x.role == "system" else x for x in problem.history)

    def _user_text(self, prompt: Prompt) -> str:
        settings = self.settings
        text = self.tokenizer.protect(prompt.problem.question)
        if prompt.hint:
            template = settings.hint_before if settings.hint_position == "before" else settings.hint_after
            text = fill(template, question=text, hint=self.tokenizer.protect(prompt.hint))
        instruction = self._instruction(prompt.problem)
        return f"{text}\n\n{instruction}" if instruction else text

    def _instruction(self, problem: Problem) -> str:
        """What the question does not already say. A supervised chat gets nothing, since its replies never saw it."""
        if problem.replies:
            return ""
        settings = self.settings
        question = " ".join(problem.question.casefold().split())
        wanted = [settings.choice_instruction] if problem.choices else []
        wanted.append(settings.code_instruction if problem.tests else self._framing(problem).instruction)
        return " ".join(
            text
            for text in wanted
            if " ".join(text.casefold().split()) not in question
            and not ("\\boxed" in text and _ASKS_FOR_BOX.search(question))
        )


def _added_by(template: str) -> str:
    """The part of a hint's template that is about the hint, set off by the same space on both sides."""
    part = next(part for part in template.split("{question}") if "{hint}" in part).rstrip()
    return part + part.removesuffix(part.lstrip())
