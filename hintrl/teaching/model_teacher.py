"""A teacher on our own sampler: a local model, or the policy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from hintrl.interface.waits import Decode, Service
from hintrl.sampling.jobs import Job
from hintrl.teaching.teacher import Query, Reply
from hintrl.text.prompts import Prompter

if TYPE_CHECKING:
    from hintrl.sampling.sampler import Sampler


@dataclass(frozen=True)
class ModelTeacher:
    """Its replies follow from the seed, so they need not be stored."""

    sampler: Sampler
    prompter: Prompter
    max_prompt_tokens: int
    is_policy: bool = True

    def reply(self, query: Query, step: int) -> Service[Reply]:
        tokens = self.prompter.message_tokens(query.message)
        room = min(query.max_tokens, self.sampler.engine.model.spec.context - len(tokens))
        if room < 1 or len(tokens) > self.max_prompt_tokens:
            return Reply(failure=f"the message's {len(tokens)} tokens pass teacher.max_prompt_tokens or the context")
        (completion,) = yield Decode(self.sampler, Job(tokens, 1, room, query.temperature, query.seed, step=step))
        if not self.is_policy and not self.sampler.busy:  # pages that outlived a step would differ after a resume
            self.sampler.clear()
        text = self.sampler.text_of(completion, self.prompter.tokenizer.decode)
        failure = "" if completion.finished else f"it was cut off at {room} tokens"
        return Reply(text, failure, prompt_tokens=len(tokens), reply_tokens=len(completion.tokens))
