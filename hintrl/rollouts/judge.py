"""A judge: a server, a function or a local model that scores each response by a rubric."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace

from ml_collections import ConfigDict

from hintrl.config import all_sources
from hintrl.errors import HintRLError
from hintrl.grading.grader import Grader
from hintrl.grading.reward_function import Graded
from hintrl.keys import JudgeSettings, TeacherSettings, settings_from
from hintrl.methods.requests import Context, Grade, Request, Steps
from hintrl.records import Award, Problem, Prompt, Response, Verdict
from hintrl.rollouts.caller import ask_once
from hintrl.rollouts.hint_service import Replier, is_local_model, open_called_teacher
from hintrl.rollouts.scheduler import Scheduler
from hintrl.rollouts.visit import Visit
from hintrl.rollouts.waits import Service, Together, grading
from hintrl.support import storage
from hintrl.support.code_digest import code_digest
from hintrl.support.credentials import hidden_in_json
from hintrl.support.logs import activity, progress_bar
from hintrl.support.plugins import load_function
from hintrl.support.seeding import derive_seed
from hintrl.teaching.replies import RememberingTeacher
from hintrl.teaching.rubrics import VERDICT_KEYS, message_for, read_verdict, rubric_of, shown_text
from hintrl.teaching.teacher import POLICY, Query, Reply
from hintrl.workdir.models import open_model


@dataclass(frozen=True)
class Judge:
    settings: JudgeSettings
    fingerprint: str  # of what answers, wherever it is: a server's model, a local one's weights, or a function
    reply: Replier
    stored: RememberingTeacher | None = None  # a local model's replies cost no money, and follow from the message

    @property
    def terms(self) -> dict[str, str]:
        """What its verdicts depend on, beside the rubric."""
        body = hidden_in_json(self.settings.extra_body)
        return {"judge": self.fingerprint, "judge.template": self.settings.template, "judge.extra_body": body}

    def check(self, problems: Iterable[Problem], rubric: str) -> None:
        lacking = [problem.id for problem in problems if not rubric_of(problem, rubric)]
        if lacking:
            raise HintRLError(
                f"The judge has no rubric for {len(lacking)} problem(s), such as {lacking[0]}. Set reward.rubric, or "
                "give each row a column `rubric`."
            )

    def keep_replies(self, folder: storage.Path, name: str) -> None:
        """Looks for its replies under that name from now on, and adds new ones there."""
        if self.stored:
            self.stored.keep_in(folder / f"{name}-{derive_seed(self.fingerprint) % 2**32:08x}.jsonl")

    def close(self) -> None:
        if self.stored:
            self.stored.close()

    def read(
        self, problem: Problem, responses: Sequence[Response], rubric: str, context: Context
    ) -> Service[list[Response]]:
        """The responses, each with its award. Equal ones are judged once, and so are sure to score the same."""
        if not responses:
            return []
        opening = responses[0].episode.opening if responses[0].episode else ""
        asked = replace(problem, question=problem.question + opening)
        texts = ["" if response.cut_off else shown_text(response) for response in responses]
        distinct = list(dict.fromkeys(texts))
        awards = yield Together([self._award(asked, text, rubric_of(problem, rubric), context) for text in distinct])
        by_text = dict(zip(distinct, awards, strict=True))
        return [response._replace(judged=by_text[text]) for response, text in zip(responses, texts, strict=True)]

    def _award(self, problem: Problem, shown: str, rubric: str, context: Context) -> Service[Award]:
        if not shown:  # a judge passes text that is cut off, and the policy would learn never to stop
            return Award(0.0, "The response is empty, or was cut off.")
        message = message_for(problem, shown, rubric, self.settings.template)
        query = Query(message, temperature=0.0, max_tokens=self.settings.max_tokens, seed=0, keys=VERDICT_KEYS)
        reply = (yield from self.reply(query, context.step)).cleaned()
        award = Award(fault=f"the judge failed: {reply.failure}") if reply.failure else read_verdict(reply.text, shown)
        context.tally.add("judge/calls")
        context.tally.add("judge/failures", int(bool(award.fault)))
        context.tally.add("judge/tokens", reply.reply_tokens)
        context.tally.add("judge/prompt_tokens", reply.prompt_tokens)
        return award


def judges_of(config: ConfigDict) -> dict[str, TeacherSettings]:
    """The settings by which each judge is reached, as a teacher's, by the name that `reward.judge` gives it."""
    shared = asdict(settings_from(JudgeSettings, config.judge))
    del shared["template"]
    names = dict.fromkeys(source.reward.judge for source in all_sources(config).values() if source.reward.judge)
    if POLICY in names:
        raise HintRLError(
            "The policy cannot judge itself. Name a model in reward.judge, such as the one in model.path."
        )
    judges = {}
    for name in names:
        where = {"url": name} if name.startswith(("http://", "https://")) else {"model": name}
        judges[name] = TeacherSettings(**{**shared, **where})
    if shared["model"] and judges and not any(judge.url for judge in judges.values()):
        raise HintRLError("judge.model is for a server. A local model is named in reward.judge itself.")
    return judges


def open_judge(config: ConfigDict, reached_by: TeacherSettings, load: Callable[[], Replier]) -> Judge:
    """The judge, which is to be closed. If it is a local model, `load` is called when its first verdict is needed."""
    settings = settings_from(JudgeSettings, config.judge)
    if is_local_model(reached_by):
        loaded = functools.cache(load)
        return Judge(settings, open_model(reached_by.model).fingerprint, lambda query, step: loaded()(query, step))

    called, served_model = open_called_teacher(reached_by, "judge")
    code = "" if served_model else code_digest(load_function(reached_by.model, "reward.judge"))
    fingerprint = served_model or str(reached_by.model)
    stored = RememberingTeacher(called, f"{fingerprint} {code} {hidden_in_json(settings.extra_body)}")

    def reply(query: Query, step: int) -> Service[Reply]:
        return (yield stored.submit(query))  # as a verdict, and not as a teacher's call, which may take any time

    return Judge(settings, fingerprint, reply, stored)


def grade_stored(grader: Grader, groups: Sequence[Graded]) -> list[list[Verdict]]:
    """The verdicts of responses that were sampled earlier. A judge's calls need a scheduler, but no policy."""
    if not grader.judge:
        return grader.grade_all(groups)
    responses = {Visit(problem, Context(), seed=0): its_own for problem, its_own in groups}

    def serve(request: Request, visit: Visit, seed: int) -> Service[list[Verdict]]:
        return grading(grader, visit.problem, responses[visit], visit.context)

    def method(problem: Problem, context: Context) -> Steps:
        return ask_once(Grade(Prompt(problem), ""), problem, context)

    with activity("Judging"), progress_bar("judging", len(groups), "problem", leave=False) as bar:
        Scheduler(serve, 1, on_done=lambda visit: bar.update()).run(method, list(responses))
    return [visit.exchanges[0][1] for visit in responses]
