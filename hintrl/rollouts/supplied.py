"""The ids of text that is supplied in place of a sampled response: a solution, or the rest of a chat."""

from typing import NamedTuple

from hintrl.messages import Message
from hintrl.methods.requests import Grade
from hintrl.text.prompts import Prompter


class Supplied(NamedTuple):
    tokens: tuple[int, ...]
    loss_mask: tuple[bool, ...]
    is_cut: bool
    spans: tuple[range, ...]  # of the assistant's turns, as far as they are kept


def supplied_ids(prompter: Prompter, request: Grade, end_token: int, room: int) -> Supplied:
    """The ids of supplied text. Only the assistant's turns take a loss, each with its end token, unless masked."""
    messages = [Message("assistant", request.text)] if isinstance(request.text, str) else request.text
    tokens: list[int] = []
    loss_mask: list[bool] = []
    between: list[Message] = []
    spans = []
    thoughtless = prompter.chat.thoughtless(messages) if request.prompt.begins_replies else [False] * len(messages)
    is_begun = request.prompt.prefix or request.prompt.start.open_turn
    for message, is_thoughtless in zip(messages, thoughtless, strict=True):
        if message.role != "assistant":
            between.append(message)
            continue
        joint = prompter.chat.joint(end_token, between, is_thoughtless) if tokens else ()
        goes_on_from_prefix = is_begun and not tokens and not message.calls
        text = message.content if goes_on_from_prefix else prompter.chat.spell(message, is_thoughtless)
        turn = (*prompter.tokenizer.encode_response(text), end_token)
        tokens += (*joint, *turn)
        spans.append(range(len(tokens) - len(turn), len(tokens)))
        loss_mask += [False] * len(joint) + [not message.is_masked] * len(turn)
        between = []
    kept = max(room, 1)
    if len(tokens) > kept:
        spans = [range(span.start, min(span.stop, kept)) for span in spans if span.start < kept]
    return Supplied(tuple(tokens[:kept]), tuple(loss_mask[:kept]), len(tokens) > kept, tuple(spans))
