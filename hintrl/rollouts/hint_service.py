"""Serves the requests that need no policy: a teacher's reply, and the leak check."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ml_collections import ConfigDict

from hintrl.config import with_overrides
from hintrl.errors import HintRLError
from hintrl.grading.grader import Grader
from hintrl.keys import LeakSettings, TeacherSettings, settings_from
from hintrl.methods.requests import Ask, FindLeak, Grade, Request
from hintrl.records import Problem, Prompt, Response, Rollout
from hintrl.rollouts.visit import Visit
from hintrl.rollouts.waits import Service, TeacherCall, grading
from hintrl.support.plugins import is_reference, load_function
from hintrl.teaching.function import FunctionTeacher
from hintrl.teaching.leaks import LeakCheck
from hintrl.teaching.replies import RememberingTeacher
from hintrl.teaching.teacher import POLICY, CalledTeacher, Query, Reply
from hintrl.workdir import migrations

Replier = Callable[[Query, int], Service[Reply]]  # with the step that waits for it
CHARS_PER_TOKEN = 2  # on the safe side: digits and LaTeX take many tokens
JUDGE_SLOT_TOKENS = 1024


def calling(teacher: RememberingTeacher) -> Replier:
    def reply(query: Query, step: int) -> Service[Reply]:
        return (yield TeacherCall(teacher.submit(query)))

    return reply


@dataclass(frozen=True)
class HintService:
    """The teacher, if there is one, and the leak check."""

    leaks: LeakCheck
    settings: TeacherSettings
    teacher: Replier | None = None
    called: RememberingTeacher | None = None  # the teacher, if it is one whose replies are stored
    served_model: str = ""  # that a server answers with

    @property
    def message_chars(self) -> int:
        return CHARS_PER_TOKEN * self.settings.max_prompt_tokens

    def serve(self, request: Request, visit: Visit, seed: int) -> Service[Any]:
        match request:
            case Ask() if self.teacher:
                return self._ask_teacher(self.teacher, request, visit, seed)
            case FindLeak():
                return self.find_leak(request.hint, visit, visit.problem)
            case Grade(prompt, str(text)):
                return self._grade_text(prompt, text, visit)
        raise HintRLError("A hint writer has no policy to sample from. It may yield Ask, Grade and FindLeak.")

    def ask(self, replier: Replier, request: Ask, visit: Visit, seed: int) -> Service[Reply]:
        temperature = self.settings.temperature if request.temperature is None else request.temperature
        limit = request.max_tokens or self.settings.max_tokens
        query = Query(request.message, temperature, limit, seed, request.keys, request.choices)
        reply = (yield from replier(query, visit.context.step)).cleaned(request.choices, request.shorten)
        if reply.failure:
            visit.failures[id(request)] = reply
        return reply

    def find_leak(self, hint: str, visit: Visit, problem: Problem) -> Service[str]:
        """Why the hint gives `problem` away, which may be the method's own. Each is checked and counted once."""
        key = hint, problem.answer
        if key not in visit.leaks:
            finding = yield self.leaks.submit(problem, hint)
            if key not in visit.leaks:
                visit.leaks[key] = finding.reason
                tally = visit.context.tally
                tally.add("hints/checked")
                tally.add("hints/leaked", int(bool(finding.reason) and not finding.unsure))
                tally.add("hints/leak_check_failed", int(finding.unsure))
        return visit.leaks[key]

    def _ask_teacher(self, teacher: Replier, request: Ask, visit: Visit, seed: int) -> Service[str]:
        reply = yield from self.ask(teacher, request, visit, seed)
        counts = {
            "teacher/calls": 1,
            "teacher/failures": int(bool(reply.failure)),
            "teacher/shortened": int(reply.shortened),
            "teacher/retries": reply.retries,
            "teacher/tokens": reply.reply_tokens,
            "teacher/prompt_tokens": reply.prompt_tokens,
            "time/teacher": reply.seconds,
        }
        for name, amount in counts.items():
            visit.context.tally.add(name, amount)
        return "" if reply.failure else reply.text

    def _grade_text(self, prompt: Prompt, text: str, visit: Visit) -> Service[Rollout]:
        (verdict,) = yield from grading(self.leaks.grader, prompt.problem, [Response(text)], visit.context)
        return Rollout(prompt, prompt, text, (), None, verdict, verdict.reward)


def leak_check_alone(config: ConfigDict, grader: Grader) -> HintService:
    """The leak check, with no teacher."""
    return HintService(LeakCheck(settings_from(LeakSettings, config.leaks), grader), teacher_of(config))


def teacher_of(config: ConfigDict) -> TeacherSettings:
    return settings_from(TeacherSettings, config.teacher)


def is_local_model(settings: TeacherSettings) -> bool:
    return bool(settings.model) and not settings.url and settings.model != POLICY and not is_function(settings)


def is_function(settings: TeacherSettings) -> bool:
    """A function without parameters is none. It gives a local model's folder, as it may in `model.path`."""
    if settings.url or not is_reference(settings.model):
        return False
    return bool(inspect.signature(load_function(settings.model, "teacher.model or reward.judge")).parameters)


def require_teacher(config: ConfigDict) -> None:
    if not (config.teacher.url or config.teacher.model):
        raise HintRLError(
            f"The method {config.method_name} needs a teacher. Set teacher.url (an OpenAI-compatible server), or "
            "teacher.model to a local model, a module:function or `policy`."
        )


@contextmanager
def open_hint_service(config: ConfigDict, grader: Grader) -> Iterator[HintService]:
    """The service, with the config's teacher if that is a server or a function.

    `Builder.actor` adds a teacher that needs a device.
    """
    hint_service = leak_check_alone(config, grader)
    settings = hint_service.settings
    if not settings.url and not is_function(settings):
        yield hint_service
        return
    teacher, served_model = open_called_teacher(settings, "teacher")
    with closing(RememberingTeacher(teacher, migrations.first_name(settings.model))) as called:
        yield replace(hint_service, teacher=calling(called), called=called, served_model=served_model)


def open_called_teacher(settings: TeacherSettings, role: str) -> tuple[CalledTeacher, str]:
    """A server that has answered a first call, with the name of its model; or a function, with ""."""
    if not settings.url:
        return FunctionTeacher(settings, role), ""
    from hintrl.teaching.server import ServerTeacher  # slow to import

    with ExitStack() as on_failure:
        server = on_failure.enter_context(closing(ServerTeacher(settings, role)))
        server.check()
        on_failure.pop_all()
    return server, server.model


def local_model_config(config: ConfigDict, teacher: TeacherSettings, role: str, context: int) -> ConfigDict:
    """A teacher or a judge as a model of its own, which shares only the mesh's keys and the dtype with the policy."""
    if teacher.max_tokens >= context:
        raise HintRLError(f"{role}.max_tokens ({teacher.max_tokens}) fills the {role}'s context of {context} tokens.")
    longest_prompt = min(teacher.max_prompt_tokens, context - teacher.max_tokens)
    # A judge has many slots, and few of its messages are near the limit. A pool for that many would dwarf its weights.
    pool_tokens = max(longest_prompt + teacher.max_tokens, JUDGE_SLOT_TOKENS * teacher.slots) if role == "judge" else 0
    keys = {
        "model.path": teacher.model,
        "model.dtype": config.model.dtype,
        "model.attention": config.model.attention,
        "prompt.max_tokens": longest_prompt,
        "prompt.thinking": teacher.thinking,
        "rollout.max_new_tokens": teacher.max_tokens,
        "rollout.slots": teacher.slots,
        "rollout.pool_tokens": pool_tokens,
        "rollout.chunk_tokens": config.rollout.chunk_tokens,
        "mesh.fsdp": config.mesh.fsdp,
        "mesh.tensor": config.mesh.tensor,
        "mesh.decode_tensor": config.mesh.decode_tensor,
        "tpu": config.tpu,
    }
    return with_overrides(ConfigDict(), keys)
