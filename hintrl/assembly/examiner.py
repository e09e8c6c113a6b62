"""The sampling half of `hintrl eval`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from hintrl.assembly.blueprint import model_overrides
from hintrl.assembly.checks import check_config
from hintrl.assembly.loading import flatten, with_overrides
from hintrl.assembly.parts import Assembly, assemble, plain_dtype
from hintrl.assembly.tasks import mixed_sources
from hintrl.data.audit import warn_listing
from hintrl.errors import HintRLError
from hintrl.evaluation.store import Store, generations
from hintrl.evaluation.tasks import Task
from hintrl.grading.grader import Grader
from hintrl.interface.visit import Visit
from hintrl.records import Problem, Prompt
from hintrl.run.sources import open_model
from hintrl.support import ladder, storage
from hintrl.support.logs import log, progress_bar

PROMPT_STEP = 64  # tasks with about the same longest prompt share their compiled programs
_SAMPLING_KEYS = (
    *("seed", "model.dtype", "model.context", "model.rope_", "rollout.stop_", "prompt.", "data.chats"),
    *("task.tools", "task.environment", "task.max_turns"),
)


class Exam(NamedTuple):
    name: str
    problems: list[Problem]
    parts: Assembly


class Examiner:
    def __init__(self, model: str, config: ConfigDict, overrides: Mapping[str, Any], choose_dtype: bool) -> None:
        self.model = model
        self.overrides = overrides
        check_config(config, required="")
        self.source = open_model(model, *model_overrides(config))
        keys = {**self.source.settings, **overrides, "model.path": model}
        if keys.get("model.dtype", "auto" if choose_dtype else config.model.dtype) == "auto":
            keys["model.dtype"] = plain_dtype()
        self.config = with_overrides(config, keys)
        check_config(self.config, required="model.path")
        # Lengths are fitted to each task later. The cap is only for choosing a mesh.
        cap = min(self.config.eval.max_new_tokens or self.config.rollout.max_new_tokens, self.source.spec.context - 1)
        lengths = {"prompt.max_tokens": 1, "rollout.max_new_tokens": cap, "eval.max_new_tokens": 0}
        self.parts = assemble(with_overrides(self.config, lengths), self.source, training=False)

    def plan(self, task: Task, store: Store, limit: int) -> Exam:
        """Fixes how `task` is sampled. The prompt limit of training does not apply: only the context does."""
        config = self.config
        context = self.source.spec.context
        asked = task.settings.get("max_new_tokens") or config.eval.max_new_tokens
        if not asked and "rollout.max_new_tokens" in self.overrides:
            asked = config.rollout.max_new_tokens
        cap = asked or config.rollout.max_new_tokens
        if not asked and not self.source.settings:
            cap = min(cap, context // 2)
        room = min(context - cap, config.prompt.max_tokens if "prompt.max_tokens" in self.overrides else context)

        chosen = task.problems[: limit or None]
        lengths = {problem.id: self.parts.prompter.length(Prompt(problem), room) for problem in chosen}
        problems = [problem for problem in chosen if lengths[problem.id] <= room]
        if not problems:
            raise HintRLError(
                f"No prompt of {task.name} fits: the model's context is {context} tokens, {cap} are for the response, "
                f"and the shortest prompt has {min(lengths.values())}. Lower eval.max_new_tokens."
            )
        too_long = [
            f"problem {name}: {n} tokens or more, with room for {room}" for name, n in lengths.items() if n > room
        ]
        warn_listing(f"prompt(s) of {task.name} are too long, and are not scored", too_long)

        sampling = {
            "repeats": task.settings.get("repeats", config.eval.repeats),
            "temperature": task.settings.get("temperature", config.eval.temperature),
            "top_p": task.settings.get("top_p", config.rollout.top_p),
            "top_k": task.settings.get("top_k", config.rollout.top_k),
            "max_new_tokens": cap,
        }
        if sampling["repeats"] > 1 and not sampling["temperature"]:
            raise HintRLError(
                f"{task.name} has {sampling['repeats']} repeats at temperature 0, which would all be equal."
            )
        self.parts.check_tasks(problems)
        own = mixed_sources(config).get(task.name, config)
        used = {k: x for k, x in flatten(own).items() if k.startswith(_SAMPLING_KEYS) and k != "prompt.max_tokens"}
        store.plan.update(model=self.model, step=self.source.step)
        store.plan_task(
            task.name,
            {"model": self.source.fingerprint, **sampling, **used},
            source=task.source,
            limit=limit,
            problems=len(problems),
            set_aside=[*task.set_aside, *too_long],
            distribution=task.settings.get("distribution"),
        )
        longest = ladder.round_up(max(lengths[problem.id] for problem in problems), PROMPT_STEP)
        if own.task.environment:  # its openings are not known yet
            longest = max(longest, config.prompt.max_tokens)
        longest = min(longest, room)
        keys = {f"{'eval' if key in ('repeats', 'temperature') else 'rollout'}.{key}": x for key, x in sampling.items()}
        keys |= {"rollout.problems_per_step": len(problems), "rollout.group_size": sampling["repeats"]}  # for the slots
        fitted = with_overrides(config, {**keys, "prompt.max_tokens": longest, "eval.max_new_tokens": 0})
        prompter = self.parts.prompter.with_limit(longest)
        return Exam(task.name, problems, replace(self.parts, config=fitted, prompter=prompter))

    def sample(self, plans: Sequence[Exam], store: Store, journal: storage.Journal, grader: Grader) -> None:
        params = None
        for name, problems, parts in plans:
            waiting = [problem for problem in problems if (name, problem.id) not in store.done]
            if len(waiting) < len(problems):
                log.info(
                    "%s: %d of %d problems are already sampled.", name, len(problems) - len(waiting), len(problems)
                )
            if not waiting:
                continue
            parts = parts.rehearsed(training=False, hints=False)
            params = params or parts.load_for_decoding()
            actor = parts.examiner(parts.actor(grader))
            actor.sampler.use(params)
            with progress_bar(name, len(problems), "problem", len(problems) - len(waiting), leave=False) as bar:

                def keep(visit: Visit, name: str = name, bar: Any = bar) -> None:
                    rows = generations(name, visit.problem, visit.sampled[0].rollouts)
                    store.done[name, visit.problem.id] = rows
                    journal.add(*rows)
                    bar.update()

                actor.attempt(waiting, parts.config.seed, keep)
