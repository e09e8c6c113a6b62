"""Renders a `Prompt` as the model's chat, and tokenises it whole."""

import functools
import re
from dataclasses import dataclass

import jinja2

from hintrl.errors import HintRLError, first_line
from hintrl.records import Problem, Prompt
from hintrl.text.templates import fill
from hintrl.text.tokenizer import Tokenizer

Tokens = tuple[int, ...]

# Llama 3.2's template would print today's date, and a run resumed tomorrow would see other prompts.
_TEMPLATE_DATE = "26 Jul 2024"
_ASKS_FOR_BOX = re.compile(r"\\boxed\{+ ?(\.\.\.|<?(your |final )*answer>?)? ?\}")


@dataclass(frozen=True)
class PromptSettings:
    """The `prompt` section of the config, which describes each field."""

    system: str
    instruction: str
    choice_instruction: str
    code_instruction: str
    chat_template: bool
    thinking: bool
    hint_position: str
    hint_after: str
    hint_before: str
    max_tokens: int


class Prompter:
    def __init__(self, tokenizer: Tokenizer, settings: PromptSettings) -> None:
        self.tokenizer = tokenizer
        self.settings = settings
        self._encode_chat = functools.lru_cache(maxsize=4096)(self._encode_chat_afresh)

    def tokens(self, prompt: Prompt) -> Tokens:
        """The canonical ids. Pieces tokenised apart would give other ids at their seams."""
        chat = self._encode_chat(self._user_text(prompt), self.settings.system)
        return chat + tuple(self.tokenizer.encode_response(prompt.prefix)) if prompt.prefix else chat

    def message_tokens(self, message: str) -> Tokens:
        """A request that is not a problem, so it has no system text or instruction."""
        return self._encode_chat(self.tokenizer.protect(message), "")

    def fits(self, prompt: Prompt) -> bool:
        """A forced prefix counts as response, so it is left out here."""
        return self.length(prompt.with_prefix(""), self.settings.max_tokens) <= self.settings.max_tokens

    def length(self, prompt: Prompt, limit: int) -> int:
        """In tokens. For a text that is sure to pass `limit`, a lower bound: tokenising takes 400 bytes a character."""
        fewest = (len(prompt.problem.question) + len(prompt.help)) // self.tokenizer.longest_token
        return fewest if fewest > limit else len(self.tokens(prompt))

    def text(self, prompt: Prompt) -> str:
        """What the model reads, for transcripts."""
        return self.tokenizer.decode(self.tokens(prompt), keep_markers=True)

    def _user_text(self, prompt: Prompt) -> str:
        settings = self.settings
        text = self.tokenizer.protect(prompt.problem.question)
        if prompt.hint:
            template = settings.hint_before if settings.hint_position == "before" else settings.hint_after
            text = fill(template, question=text, hint=self.tokenizer.protect(prompt.hint))
        instruction = self._instruction(prompt.problem)
        return f"{text}\n\n{instruction}" if instruction else text

    def _instruction(self, problem: Problem) -> str:
        """What the question does not already say."""
        settings, question = self.settings, " ".join(problem.question.casefold().split())
        wanted = [settings.choice_instruction] if problem.choices else []
        wanted.append(settings.code_instruction if problem.tests else settings.instruction)
        return " ".join(
            text
            for text in wanted
            if " ".join(text.casefold().split()) not in question
            and not ("\\boxed" in text and _ASKS_FOR_BOX.search(question))
        )

    def _encode_chat_afresh(self, user: str, system: str) -> Tokens:
        tokenizer = self.tokenizer
        if not (self.settings.chat_template and tokenizer.inner.chat_template):
            return (*tokenizer.start_ids, *tokenizer.encode("".join(f"{part}\n\n" for part in (system, user) if part)))
        messages = [{"role": "system", "content": system}] if system else []
        try:
            chat = tokenizer.inner.apply_chat_template(
                [*messages, {"role": "user", "content": user}],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=self.settings.thinking,
                date_string=_TEMPLATE_DATE,
            )
        except jinja2.TemplateError as error:
            raise HintRLError(
                f"The model's chat template refused the prompt ({first_line(error)}). "
                "Empty prompt.system, or set prompt.chat_template=False."
            ) from error
        return tuple(tokenizer.encode(chat))
