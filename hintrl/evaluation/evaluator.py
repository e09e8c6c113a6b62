"""The sampling half of `hintrl eval`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ml_collections import ConfigDict

from hintrl.builder import Builder, builder_for, plain_dtype
from hintrl.checks import check_config
from hintrl.config import all_sources, flatten, with_overrides
from hintrl.data.audit import warn_listing
from hintrl.errors import HintRLError, Outdated
from hintrl.evaluation.store import Store, generations, mark_unclosed_thoughts
from hintrl.evaluation.tasks import Task, check_repeats
from hintrl.grading.grader import Grader
from hintrl.keys import with_role
from hintrl.planning.run_spec import model_overrides
from hintrl.records import Problem, Prompt
from hintrl.rollouts.visit import Visit
from hintrl.support import buckets, storage
from hintrl.support.logs import log, progress_bar
from hintrl.support.options import Role
from hintrl.workdir.identity import Identity, differences, identity_of
from hintrl.workdir.models import open_model, split_of
from hintrl.workdir.split import ProblemKeys, Split

PROMPT_STEP = 64  # tasks with about the same longest prompt share their compiled programs


class Evaluator:
    """Samples a model's responses to the tasks of an evaluation."""

    def __init__(self, model: str, config: ConfigDict, overrides: Mapping[str, Any], choose_dtype: bool) -> None:
        self.model = model
        self.overrides = overrides
        self._planned: dict[str, tuple[list[Problem], Builder]] = {}  # by task, with the sizes that suit it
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
        self.builder = builder_for(with_overrides(self.config, lengths), self.source, training=False)

    def plan(self, task: Task, store: Store, limit: int) -> None:
        """Fixes how `task` is sampled. The prompt limit of training does not apply: only the context does."""
        config = self.config
        context = self.source.spec.context
        cap = self._response_cap(task)
        refused = {p.id: cause for p in task.problems if (cause := self.builder.prompter.why_refused(p))}
        task.set_aside_if(lambda problem: refused.get(problem.id, ""))
        chosen = task.problems[: limit or None]
        lengths = self._fitting_lengths(task.name, chosen, cap)
        problems = [problem for problem in chosen if problem.id in lengths]
        sampling = {
            "repeats": task.settings.get("repeats", config.eval.repeats),
            "temperature": task.settings.get("temperature", config.eval.temperature),
            "top_p": task.settings.get("top_p", config.rollout.top_p),
            "top_k": task.settings.get("top_k", config.rollout.top_k),
            "max_new_tokens": cap,
        }
        check_repeats(task.name, sampling["repeats"], sampling["temperature"])
        self.builder.check_tasks(problems)
        own = all_sources(config)[task.problems[0].source]
        identity = identity_of(with_role(flatten(own), Role.SAMPLING), {"model": self.source.fingerprint, **sampling})
        _check_alike(store, task.name, identity)
        store.plan_task(
            task.name,
            sampling=identity,
            source=task.source,
            limit=limit,
            problems=len(chosen),
            set_aside=task.set_aside,
            refused=refused,
            too_long=[problem.id for problem in chosen if problem.id not in lengths],
            distribution=task.settings.get("distribution"),
            **self._trained_on(chosen),
        )
        stored = (row for (name, _), rows in store.done.items() if name == task.name for row in rows)
        mark_unclosed_thoughts(stored, self.builder.prompter.chat.thought_frame)
        store.plan.update(model=self.model, step=self.source.step)

        longest = buckets.round_up(max(lengths.values()), PROMPT_STEP)
        if own.task.environment:  # its openings are not known yet
            longest = max(longest, config.prompt.max_tokens)
        # These size the KV cache. A longer prompt takes its room from its response.
        cap = min(cap, context - min(lengths.values()))
        longest = min(longest, context - cap)
        keys = {f"{'eval' if key in ('repeats', 'temperature') else 'rollout'}.{key}": x for key, x in sampling.items()}
        keys |= {"rollout.problems_per_step": len(problems), "rollout.group_size": sampling["repeats"]}  # for the slots
        keys |= {"prompt.max_tokens": longest, "rollout.max_new_tokens": cap, "eval.max_new_tokens": 0}
        fitted = with_overrides(config, keys)
        prompter = self.builder.prompter.with_limit(longest)
        self._planned[task.name] = problems, replace(self.builder, config=fitted, prompter=prompter)

    def _response_cap(self, task: Task) -> int:
        config = self.config
        asked = task.settings.get("max_new_tokens") or config.eval.max_new_tokens
        if asked or self.source.settings or "rollout.max_new_tokens" in self.overrides:
            return asked or config.rollout.max_new_tokens
        return min(config.rollout.max_new_tokens, self.source.spec.context // 2)

    def _fitting_lengths(self, task: str, problems: Sequence[Problem], cap: int) -> dict[str, int]:
        """The length of each prompt that leaves room for a response, by its problem's id."""
        context = self.source.spec.context
        room = min(context - 1, self.config.prompt.max_tokens if "prompt.max_tokens" in self.overrides else context)
        lengths = {problem.id: self.builder.prompter.length(Prompt(problem), room) for problem in problems}
        fitting = {name: length for name, length in lengths.items() if length <= room}
        if not fitting:
            raise HintRLError(
                f"No prompt of {task} fits: there is room for {room} tokens, and the shortest has "
                f"{min(lengths.values())}. The model's context is {context}."
            )
        too_long = [
            f"problem {name}: {n} tokens or more, with room for {room}" for name, n in lengths.items() if n > room
        ]
        warn_listing(f"prompt(s) of {task} are too long, and count as failed", too_long)
        cramped = sum(length + cap > context for length in fitting.values())
        if cramped:
            log.info("%s: %d prompt(s) leave fewer than %d tokens, and get the room that is left.", task, cramped, cap)
        return fitting

    def _trained_on(self, problems: Sequence[Problem]) -> dict[str, Any]:
        """The ids of those that the model was trained on. None if no run of hintrl made it."""
        source = self.source
        split = split_of(str(source.folder) if source.step is None else source.name)
        if split == Split() and source.step is None:
            return {"trained_on": None, "trained_on_is_complete": False}
        key_of = ProblemKeys(flatten(self.config))
        seen = [problem.id for problem in problems if key_of(problem) in split.trained]
        return {"trained_on": seen, "trained_on_is_complete": split.is_complete}

    def sample(self, store: Store, journal: storage.Journal, grader: Grader) -> None:
        """Samples what the store lacks of each task that was planned."""
        params = None
        for name, (problems, builder) in self._planned.items():
            waiting = [problem for problem in problems if (name, problem.id) not in store.done]
            if len(waiting) < len(problems):
                log.info(
                    "%s: %d of %d problems are already sampled.", name, len(problems) - len(waiting), len(problems)
                )
            if not waiting:
                continue
            builder = builder.precompiled(training=False, hints=False)
            params = params or builder.load_weights()
            actor = builder.evaluation_actor(builder.actor(grader))
            actor.sampler.use(params)
            with progress_bar(name, len(problems), "problem", len(problems) - len(waiting), leave=False) as bar:

                def keep(visit: Visit, name: str = name, bar: Any = bar) -> None:
                    rows = generations(name, visit.problem, visit.sampled[0].rollouts)
                    mark_unclosed_thoughts(rows, self.builder.prompter.chat.thought_frame)
                    store.done[name, visit.problem.id] = rows
                    journal.add(*rows)
                    bar.update()

                actor.attempt(waiting, builder.config.seed, keep)


def _check_alike(store: Store, task: str, identity: Identity) -> None:
    """Refuses to mix generations that come from different models, or that were sampled in different ways."""
    for name, stored in store.sampled_with().items():
        changed = differences(stored, identity if name == task else {"model": identity["model"]})
        if changed:
            raise Outdated(
                f"{store.folder} holds generations of {name} with other settings:", "Use a new --out.", changed
            )
