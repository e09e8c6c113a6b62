"""A teacher or a judge behind an OpenAI-compatible server."""

import asyncio
import json
import os
import re
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import openai

from hintrl.errors import HintRLError, first_line
from hintrl.keys import TeacherSettings
from hintrl.support import credentials
from hintrl.support.logs import log
from hintrl.teaching.teacher import CUT_OFF, Query, Reply
from hintrl.text import thoughts

T = TypeVar("T")
GREETING = Query("Say hello.", temperature=0.0, max_tokens=256, seed=0)
LONG_GREETING = replace(GREETING, max_tokens=4096)
_LIMIT_DOES_NOT_FIT = re.compile(r"context (length|window|size)|max_model_len|is too large", re.IGNORECASE)
SPENT_ON_THINKING = "it reached its limit by thinking"
_PLAIN_HEADERS = ("host", "accept", "connection", "content-", "user-agent", "x-stainless-")
_requests: ContextVar[int] = ContextVar("requests", default=0)  # of one call; the client counts only those that succeed


async def _count_request(request: Any) -> None:
    _requests.set(_requests.get() + 1)


async def _drop_credentials(request: Any) -> None:
    """The client adds headers from OpenAI's environment variables, which are not meant for another server."""
    for name in list(request.headers):
        if not name.startswith(_PLAIN_HEADERS):
            del request.headers[name]


class _Answer(NamedTuple):
    reply: Reply
    shows_thinking: bool = False


class ServerTeacher:
    """Calls run on an event loop of their own, where one that passes its deadline can be cancelled.

    `role` is the section of the config that its messages name.
    """

    def __init__(self, settings: TeacherSettings, role: str = "teacher") -> None:
        self._role = role
        self._settings = settings
        self.model = settings.model  # unset, `check` asks the server for it
        self._variable = credentials.key_variable(settings.url, settings.api_key_env)
        self._key = os.environ.get(self._variable, "").strip()
        self._extra_body = json.loads(credentials.with_variables(settings.extra_body or "{}"))
        self._secrets = [self._key, *(os.environ[name] for name in credentials.variables_in(settings.extra_body))]
        self._secrets += credentials.secrets_in_json(settings.extra_body)
        hooks = [_count_request] if self._variable else [_count_request, _drop_credentials]
        self._length_field = "max_tokens"
        self._takes_temperature = True
        self._thinks = False
        self._client = openai.AsyncOpenAI(
            base_url=settings.url,
            api_key=self._key or "none",
            max_retries=settings.retries,
            timeout=None,
            http_client=openai.DefaultAsyncHttpxClient(event_hooks={"request": hooks}),
        )
        self._places = asyncio.Semaphore(settings.concurrency)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="hintrl-teacher", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Makes one tiny call, to refuse a wrong address, key or model early, and to learn whether the model thinks."""
        self.model = self.model or self._run(self._only_model()).result()
        reply, shows_thinking = self._run(self._answer(GREETING)).result()
        while self._adapt(reply.failure):
            reply, shows_thinking = self._run(self._answer(GREETING)).result()
        if reply.unreachable or reply.failure.startswith("the reply is not"):
            raise self._refusal(reply.failure)
        if reply.failure.startswith(CUT_OFF) and not shows_thinking:
            # Where the template opens the block and the server has no parser, a thought shows only as it ends.
            reply, shows_thinking = self._run(self._answer(LONG_GREETING)).result()
        # If that call timed out, it is safer to lose hints that are cut off than to take thoughts for them.
        self._thinks = self._thinks or shows_thinking or reply.unreachable
        if self._thinks:
            role = self._role
            log.info("The %s thinks, so it gets %s.thinking_tokens (%d) more.", role, role, self._thinking_tokens)

    def _adapt(self, failure: str) -> bool:
        """Whether the failure called for a change. OpenAI's reasoning models refuse each of three things in turn."""
        if "max_completion_tokens" in failure and self._length_field == "max_tokens":
            self._length_field = "max_completion_tokens"
        elif "temperature" in failure and self._takes_temperature:
            log.info("The %s refuses a temperature, so it uses its own.", self._role)
            self._takes_temperature = False
            self._thinks = True
        elif "output limit" in failure and not self._thinks:
            self._thinks = True
        else:
            return False
        return True

    @property
    def _thinking_tokens(self) -> int:
        return self._settings.thinking_tokens if self._thinks else 0

    def submit(self, query: Query) -> Future[Reply]:
        return self._run(self._reply(query))

    def close(self) -> None:
        self._run(self._shut_down()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _reply(self, query: Query) -> Reply:
        return (await self._answer(query)).reply

    async def _answer(self, query: Query) -> _Answer:
        async with self._places:
            started = time.monotonic()
            try:
                # The client's own timeout is for each read, so a trickle would never trip it.
                async with asyncio.timeout(self._settings.deadline_seconds):
                    body = await self._post_within_context(query)
                reply, shows_thinking = _read(self._redact(body), self._thinks, self._role)
            except Exception as error:
                reply = Reply(failure=self._describe(error), unreachable=True)
                shows_thinking = False
            reply = replace(reply, retries=max(_requests.get() - 1, 0), seconds=time.monotonic() - started)
            return _Answer(reply, shows_thinking)

    async def _post_within_context(self, query: Query) -> str:
        """vLLM refuses a limit that passes its context. With none, it gives what is left, which is then less."""
        try:
            return await self._post(query, {self._length_field: query.max_tokens + self._thinking_tokens})
        except openai.BadRequestError as error:
            if not _LIMIT_DOES_NOT_FIT.search(str(error)):
                raise
        _requests.set(_requests.get() - 1)  # what follows is not a retry
        return await self._post(query, {})

    async def _post(self, query: Query, limit: dict[str, int]) -> str:
        response = await self._client.chat.completions.with_raw_response.create(
            model=self.model,
            messages=[{"role": "user", "content": query.message}],
            temperature=query.temperature if self._takes_temperature else openai.omit,
            extra_body={**limit, **self._extra_body},
        )
        return response.text

    async def _only_model(self) -> str:
        try:
            async with asyncio.timeout(self._settings.deadline_seconds):
                names = [model.id for model in (await self._client.models.list()).data]
        except Exception as error:
            raise self._refusal(self._describe(error)) from None
        if len(names) != 1:
            key = "teacher.model (--teacher_model)" if self._role == "teacher" else f"{self._role}.model"
            raise HintRLError(
                f"Name the model with {key}: {self._settings.url} lists {len(names)}, such as {', '.join(names[:5])}."
            )
        return names[0]

    async def _shut_down(self) -> None:
        calls = asyncio.all_tasks() - {asyncio.current_task()}
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        await self._client.close()

    def _describe(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no reply within {self._role}.deadline_seconds ({self._settings.deadline_seconds:g})"
        cause = self._redact(first_line(error))[:400]
        is_refused = isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError)
        return f"{cause}. {self._about_key()}" if is_refused else cause

    def _about_key(self) -> str:
        if not self._variable:
            return (
                f"No key was sent: ${credentials.OPENAI_VARIABLE} goes only to OpenAI's own host. Name the variable "
                f"that holds this server's key, with --config.{self._role}.api_key_env=NAME"
            )
        return f"Its key is read from ${self._variable}, which is {'set' if self._key else 'not set'}"

    def _redact(self, text: str) -> str:
        """Servers echo a key that they refuse. A short one is a placeholder, and may be an ordinary word."""
        for secret in self._secrets:
            if len(secret) >= 8:
                text = text.replace(secret, "[key]")
        return text

    def _refusal(self, cause: str) -> HintRLError:
        return HintRLError(
            f"The {self._role} at {self._settings.url} cannot be used ({cause}). Its URL usually ends in /v1."
        )


def _read(body: str, known_to_think: bool, role: str) -> _Answer:
    try:
        parsed = json.loads(body)
        choice = parsed["choices"][0]
        message = choice["message"]
        usage = parsed.get("usage") or {}
        content = message.get("content")
        finish = choice.get("finish_reason")
        prompt_tokens = int(usage.get("prompt_tokens") or 0)
        reply_tokens = int(usage.get("completion_tokens") or 0)
        counted_thought = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    except (ValueError, LookupError, TypeError, AttributeError):
        return _Answer(Reply(failure=f"the reply is not a chat completion: {body[:80]!r}"))

    text = content if isinstance(content, str) else ""
    thought_apart = bool(counted_thought or message.get("reasoning_content") or message.get("reasoning"))
    shows_thinking = thought_apart or thoughts.START in text or thoughts.END in text
    thought_ended = thoughts.END in text or (thought_apart and bool(text.strip()))
    failure = ""
    if finish == "content_filter":
        failure = "it was filtered"
    elif finish == "length" and (known_to_think or shows_thinking) and not thought_ended:
        failure = f"{SPENT_ON_THINKING}, {reply_tokens} tokens. Raise {role}.thinking_tokens, or the server's context"
    elif finish == "length":
        failure = f"{CUT_OFF} at {role}.max_tokens"
    return _Answer(Reply(text, failure, prompt_tokens=prompt_tokens, reply_tokens=reply_tokens), shows_thinking)
