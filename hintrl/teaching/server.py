"""A teacher behind an OpenAI-compatible server."""

import asyncio
import json
import os
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

import openai

from hintrl.errors import HintRLError, first_line
from hintrl.support.logs import log
from hintrl.teaching.teacher import CUT_OFF, Query, Reply, TeacherSettings

T = TypeVar("T")
THINKING_TOKENS = 16_384  # that a reasoning model gets beside its reply's limit
SPENT_ON_THINKING = "it reached its limit by thinking"
_requests: ContextVar[int] = ContextVar("requests", default=0)  # of one call; the client counts only those that succeed


async def _count_request(request: Any) -> None:
    _requests.set(_requests.get() + 1)


class ServerTeacher:
    """Calls run on an event loop of their own, where one that passes its deadline can be cancelled."""

    def __init__(self, settings: TeacherSettings) -> None:
        self._settings = settings
        self._model = settings.model
        self._key = os.environ.get(settings.api_key_env, "").strip()
        self._extra_body = json.loads(settings.extra_body or "{}")
        self._length_field = "max_tokens"
        self._takes_temperature = True
        self._thinking_tokens = 0
        self._client = openai.AsyncOpenAI(
            base_url=settings.url,
            api_key=self._key or "none",
            max_retries=settings.retries,
            timeout=None,
            http_client=openai.DefaultAsyncHttpxClient(event_hooks={"request": [_count_request]}),
        )
        self._places = asyncio.Semaphore(settings.concurrency)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="hintrl-teacher", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Makes one tiny call, so that a wrong address, key or model is refused before any long work."""
        self._model = self._model or self._run(self._only_model()).result()
        while self._adapt((reply := self.submit(Query("Say hello.", 0.0, 1, 0)).result()).failure):
            continue
        if reply.unreachable or reply.failure.startswith("the reply is not"):
            raise self._refusal(reply.failure)

    def _adapt(self, failure: str) -> bool:
        """Whether the failure called for a change. OpenAI's reasoning models refuse each of three things in turn."""
        if "max_completion_tokens" in failure and self._length_field == "max_tokens":
            self._length_field = "max_completion_tokens"
        elif "temperature" in failure and self._takes_temperature:
            log.info("The teacher refuses a temperature, so it uses its own.")
            self._takes_temperature = False
            self._thinking_tokens = THINKING_TOKENS
        elif (SPENT_ON_THINKING in failure or "output limit" in failure) and not self._thinking_tokens:
            self._thinking_tokens = THINKING_TOKENS
        else:
            return False
        return True

    def submit(self, query: Query) -> Future[Reply]:
        return self._run(self._call(query))

    def close(self) -> None:
        self._run(self._shut_down()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _call(self, query: Query) -> Reply:
        async with self._places:
            started = time.monotonic()
            try:
                # The client's own timeout is for each read, so a trickle would never trip it.
                async with asyncio.timeout(self._settings.deadline_seconds):
                    response = await self._client.chat.completions.with_raw_response.create(
                        model=self._model,
                        messages=[{"role": "user", "content": query.message}],
                        temperature=query.temperature if self._takes_temperature else openai.omit,
                        extra_body={self._length_field: query.max_tokens + self._thinking_tokens, **self._extra_body},
                    )
                reply = _read(self._redact(response.text))
            except Exception as error:
                reply = Reply(failure=self._describe(error), unreachable=True)
            return replace(reply, retries=max(_requests.get() - 1, 0), seconds=time.monotonic() - started)

    async def _only_model(self) -> str:
        try:
            async with asyncio.timeout(self._settings.deadline_seconds):
                names = [model.id for model in (await self._client.models.list()).data]
        except Exception as error:
            raise self._refusal(self._describe(error)) from None
        if len(names) != 1:
            raise HintRLError(
                f"Name the model with teacher.model (--teacher_model): {self._settings.url} lists {len(names)}, "
                f"such as {', '.join(names[:5])}."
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
            return f"no reply within teacher.deadline_seconds ({self._settings.deadline_seconds:g})"
        return self._redact(first_line(error))[:400]

    def _redact(self, text: str) -> str:
        """Servers echo a key that they refuse. A short one is a placeholder, and may be an ordinary word."""
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    def _refusal(self, cause: str) -> HintRLError:
        state = "set" if self._key else "not set"
        return HintRLError(
            f"The teacher at {self._settings.url} cannot be used ({cause}). Its URL usually ends in /v1, and its "
            f"key is read from ${self._settings.api_key_env}, which is {state}."
        )


def _read(body: str) -> Reply:
    try:
        parsed = json.loads(body)
        choice = parsed["choices"][0]
        usage = parsed.get("usage") or {}
        text = choice["message"].get("content")
        finish = choice.get("finish_reason")
        tokens = [int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens")]
        thought = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    except (ValueError, LookupError, TypeError, AttributeError):
        return Reply(failure=f"the reply is not a chat completion: {body[:80]!r}")
    failure = {"length": f"{CUT_OFF} at teacher.max_tokens", "content_filter": "it was filtered"}.get(str(finish), "")
    if finish == "length" and thought:
        failure = f"{SPENT_ON_THINKING}, {thought} tokens. Raise teacher.max_tokens"
    return Reply(text if isinstance(text, str) else "", failure, prompt_tokens=tokens[0], reply_tokens=tokens[1])
