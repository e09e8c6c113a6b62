"""Serves the requests that need no policy: a teacher's reply, and the leak check."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hintrl.errors import HintRLError
from hintrl.interface.method import Ask, FindLeak, Grade, Request
from hintrl.interface.visit import Visit
from hintrl.interface.waits import Call, Service, grading
from hintrl.records import Problem, Prompt, Response, Rollout
from hintrl.teaching.leaks import LeakCheck
from hintrl.teaching.replies import RememberingTeacher
from hintrl.teaching.teacher import Query, Reply, TeacherSettings

Replier = Callable[[Query, int], Service[Reply]]  # with the step that waits for it
CHARS_PER_TOKEN = 2  # on the safe side: digits and LaTeX take many tokens


def calling(teacher: RememberingTeacher) -> Replier:
    def reply(query: Query, step: int) -> Service[Reply]:
        return (yield Call(teacher.submit(query)))

    return reply


@dataclass(frozen=True)
class Tutoring:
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
                return self._grade_text(prompt, text)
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

    def _grade_text(self, prompt: Prompt, text: str) -> Service[Rollout]:
        (verdict,) = yield grading(self.leaks.grader, prompt.problem, [Response(text)])
        return Rollout(prompt, prompt, text, (), None, verdict, verdict.reward)
