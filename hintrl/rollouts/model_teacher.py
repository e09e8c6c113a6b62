"""A teacher or a judge on our own sampler: a local model, or the policy."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hintrl.errors import HintRLError
from hintrl.rollouts.waits import OnDevices, Service
from hintrl.sampling.jobs import Bookmark, Job
from hintrl.sampling.sampler import Sampler
from hintrl.sampling.stops import StopStrings
from hintrl.support.seeding import derive_seed
from hintrl.teaching.parsing import whole_sentences
from hintrl.teaching.teacher import CUT_OFF, POLICY, Query, Reply
from hintrl.text import thoughts
from hintrl.text.prompts import Prompter

VALUE_ENDS = ('",', '"}', '" }', '"\n', "\n\n")
LINE_ENDS = (".\n",)
_QUOTE = re.compile(r'(\\.)|"', re.DOTALL)  # an escape, or a bare quote


@dataclass(frozen=True)
class ModelTeacher:
    """Its replies follow from the seed, so they need not be stored."""

    sampler: Sampler
    prompter: Prompter
    max_prompt_tokens: int
    role: str = POLICY  # or teacher, or judge

    def reply(self, query: Query, step: int) -> Service[Reply]:
        prompt = self.prompter.message_tokens(query.message)
        frame = self.prompter.chat.thought_frame
        if frame.prompt_opens and (query.keys or query.choices):  # what we put into its mouth is not a thought
            prompt += tuple(self._encode(frame.without_thought))
        # Each forced part is tokenised again with the text before it, which may take a few tokens more.
        forced = sum(len(self._encode(f'", "{part}": "')) + 2 for part in (*query.keys, *query.choices))
        room = min(query.max_tokens, self.sampler.engine.model.spec.context - len(prompt) - forced)
        if room < 1 or len(prompt) > self.max_prompt_tokens:
            section = "judge" if self.role == "judge" else "teacher"
            return Reply(failure=f"the message's {len(prompt)} tokens pass {section}.max_prompt_tokens or the context")
        job = Job(prompt, 1, room, query.temperature, query.seed, step=step)
        if query.keys:
            reply = yield from self._object(job, query.keys)
        elif query.choices:
            reply = yield from self._choice(job, query.choices)
        else:
            reply = yield from self._free(job)
            if frame.prompt_opens:  # so that a thought which never ends is seen to be one
                reply = replace(reply, text=thoughts.START + reply.text)
        if self.role != POLICY and not self.sampler.busy:  # pages that outlived a step would differ after a resume
            self.sampler.clear()
        return replace(reply, prompt_tokens=len(prompt))

    def _free(self, job: Job, start: str = "") -> Service[Reply]:
        return (yield from self._part(job, start))[0]

    def _part(self, job: Job, start: str) -> Service[tuple[Reply, Bookmark | None]]:
        """What the model writes after `start`, which is put into its mouth, and where a next part may go on."""
        (completion,) = yield OnDevices(self.sampler, replace(job, prompt=(*job.prompt, *self._encode(start))))
        text = self.sampler.text_of(completion, self.prompter.tokenizer.decode, job.stop_strings)
        failure = "" if completion.finished else f"{CUT_OFF} at {job.limits[0]} tokens"
        return Reply(text, failure, reply_tokens=len(completion.tokens)), completion.bookmark

    def _object(self, job: Job, keys: Sequence[str]) -> Service[Reply]:
        """A reply that is a JSON object.

        We write the JSON, and the model only the text under each key, with an equal share of the tokens.
        """
        stops = StopStrings(VALUE_ENDS, self.prompter.tokenizer.decode)
        job = replace(job, max_new_tokens=max(job.limits[0] // len(keys), 1), stop_strings=stops, is_turn=True)
        bookmark = None  # so that a part keeps its place in the queue, and finds the pages of the one before
        text = "{"
        tokens = 0
        shortened = False
        for number, key in enumerate(keys):
            text += f'{", " * bool(number)}{json.dumps(key)}: "'
            part, bookmark = yield from self._part(replace(job, seed=derive_seed(job.seed, key), after=bookmark), text)
            value = (part.failure and whole_sentences(part.text)) or part.text
            text += _QUOTE.sub(lambda found: found[1] or r"\"", value.strip().rstrip('"\\')) + '"'
            tokens = tokens + part.reply_tokens
            shortened = shortened or bool(part.failure)
        return Reply(text + "}", reply_tokens=tokens, shortened=shortened)

    def _choice(self, job: Job, choices: Sequence[str]) -> Service[Reply]:
        """The label whose first token is the likeliest, and what the model then adds on that line."""
        by_token = {self._encode(choice)[0]: choice for choice in choices}
        if len(by_token) < len(choices):
            raise HintRLError(f"The choices {', '.join(choices)} must differ in their first token.")
        (chosen,) = yield OnDevices(self.sampler, replace(job, max_new_tokens=1, choices=list(by_token)))
        label = by_token[chosen.tokens[0]]
        stops = StopStrings(LINE_ENDS, self.prompter.tokenizer.decode)
        rest = yield from self._free(replace(job, stop_strings=stops), f"{label}:")
        return replace(rest, text=f"{label}: {rest.text.strip()}", reply_tokens=1 + rest.reply_tokens)

    def _encode(self, text: str) -> list[int]:
        return self.prompter.tokenizer.encode_response(text)
