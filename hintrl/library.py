"""The parts of a run, for a loop of one's own. Each method is a few lines over what the commands use."""

import operator
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from hintrl.builder import Builder, builder_for, open_grader
from hintrl.checks import check_config
from hintrl.config import is_recipe, resolve_config, unflatten
from hintrl.errors import HintRLError
from hintrl.keys import CheckpointSettings, settings_from
from hintrl.methods.requests import Grade, Sample
from hintrl.parallel import hosts
from hintrl.records import Group, Problem, Prompt, Rollout
from hintrl.rollouts.actor import Actor
from hintrl.support import storage
from hintrl.support.logs import log, show_logs
from hintrl.support.tally import Tally
from hintrl.training.optimizer import learning_rate_at
from hintrl.training.scoring import score
from hintrl.training.state import TrainState
from hintrl.training.update import Batch
from hintrl.workdir import checkpoints
from hintrl.workdir.checkpoints import CheckpointWriter, Progress
from hintrl.workdir.files import Workdir
from hintrl.workdir.models import open_model, split_step

Asked = Prompt | Problem | str


class Model:
    """A tokenizer, a grader and the programs for one mesh. The weights are in the state that each method is given.

    On many hosts, each runs the same script: process 0 does the work with its own arguments, and all get its result.
    """

    def __init__(
        self, config: ConfigDict, step: int, builder: Builder | None = None, run_id: str = "", trainable: bool = True
    ) -> None:
        self.config = config
        self.step = step  # the step of the checkpoint that it was loaded from, or 0
        self._own_builder = builder
        self._run_ids = {run_id}
        self._trainable = trainable
        self._calls = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """The other hosts only follow, so they need none of the parts."""
        return Model, (self.config, self.step)

    @hosts.command
    def sample(
        self,
        state: TrainState,
        prompts: Iterable[Asked] | str,
        count: int | None = None,
        temperature: float | None = None,
        max_new_tokens: int | None = None,
        seed: int | None = None,
    ) -> list[Group]:
        """A graded group for each prompt. Unset, the settings are the config's, and each call has a fresh seed.

        A plain string is a question without a row, so its rollouts are not graded.
        """
        given: dict[str, Any] = {"group_size": count, "temperature": temperature, "max_new_tokens": max_new_tokens}
        settings = replace(self._actor.settings, **{name: x for name, x in given.items() if x is not None})
        if min(settings.group_size, settings.max_new_tokens) < 1 or not 0 <= settings.temperature < np.inf:
            raise HintRLError("count and max_new_tokens must be at least 1, and the temperature 0 or more.")
        actor = replace(self._actor, settings=settings)
        asked = [self._prompt(prompt) for prompt in ([prompts] if isinstance(prompts, str) else prompts)]
        for prompt in asked:
            self._check_context(prompt.with_prefix(""), settings.max_new_tokens - len(prompt.start.tokens))
            if not actor.fits(prompt):
                raise HintRLError(f"Problem {prompt.problem.id}, with its help, passes prompt.max_tokens or the cap.")
        actor.grader.check(prompt.problem for prompt in asked)
        self._builder.check_tasks([prompt.problem for prompt in asked])
        self._calls += 1
        actor.sampler.use(state.weights)
        try:
            call = ["call", self._calls] if seed is None else [operator.index(seed)]
            names = [self.config.seed, *call]
            visits = actor.serve_each([Sample(prompt) for prompt in asked], names)
        finally:
            actor.sampler.release()  # the next update donates the weights, and needs the memory
        if dropped := sum(visit.context.tally.values().get("hints/dropped", 0) for visit in visits):
            log.warning("%d hint(s) leak, and were not shown. leaks.drop=False keeps them.", dropped)
        groups = [visit.sampled[0] for visit in visits]
        if settings.temperature != self.config.rollout.temperature:
            # The update scores at the config's temperature, so these log-probs are no base for its ratio.
            groups = [g.with_rollouts(replace(r, other_temperature=True) for r in g.rollouts) for g in groups]
        return [group.with_rollouts(replace(r, weight_steps=()) for r in group.rollouts) for group in groups]

    @hosts.command
    def score(
        self, state: TrainState, pairs: Iterable[tuple[Asked, Rollout | str | Sequence[int]]]
    ) -> list[np.ndarray]:
        """The log-prob of each token of each (prompt, response), at `rollout.temperature`. Text gets no stop token."""
        tokenized = []
        for asked, response in pairs:
            prompt = self._prompt(asked)
            if isinstance(response, Rollout):
                prompt = response.as_read(response.after(prompt))
            tokens = self._tokens(response)
            self._check_context(prompt, len(tokens))
            tokenized.append((self._builder.prompter.tokens(prompt), tokens))
        return score(state.rule.policy, self._builder.packer, state.weights, tokenized)

    @hosts.command
    def grade(self, pairs: Iterable[tuple[Prompt | Problem, str]]) -> list[Rollout]:
        """A rollout for each (prompt, text), graded as if the model had written it and stopped. It can join a group."""
        requests = [Grade(self._prompt(prompt), text) for prompt, text in pairs]
        actor = self._actor
        actor.grader.check(request.prompt.problem for request in requests)
        return [visit.exchanges[0][1] for visit in actor.serve_each(requests, [0])]

    @hosts.command
    def encode(self, prompt: Asked) -> list[int]:
        """The token ids of a prompt, as the model reads it."""
        return list(self._builder.prompter.tokens(self._prompt(prompt)))

    @hosts.command
    def decode(self, tokens: Iterable[int]) -> list[str]:
        """The text of each token."""
        return [self._builder.prompter.tokenizer.decode([token], keep_markers=True) for token in tokens]

    @hosts.command
    def batches(
        self, state: TrainState, groups: Iterable[Group], step: int = 1, learning_rate: float | None = None
    ) -> list[Batch]:
        """The groups as `optim.updates_per_batch` batches for `update`.

        Unset, the learning rate is the config's at `step`.
        """
        if state.optimizer_state is None:
            raise HintRLError("This model was loaded with trainable=False, so it cannot be updated.")
        if learning_rate is None:
            learning_rate = learning_rate_at(self.config.optim, step, max(self.config.steps, step))
        batcher = self._builder.batcher(self._builder.prompter.tokens)
        kept = [group for group in groups if group.rollouts]
        return batcher.batches(state, kept, self.config.optim.updates_per_batch, learning_rate, Tally(), step - 1)

    @hosts.command
    def save(self, state: TrainState, workdir: storage.Name, step: int) -> storage.Path:
        """Writes a checkpoint that `load_model`, `evaluate` and `export` open. It never overwrites another run."""
        folder = Workdir(workdir)
        if state.optimizer_state is None:
            raise HintRLError("This model was loaded with trainable=False, so it has no state to save.")
        with folder.locked():
            last = checkpoints.last_step(folder.checkpoints)
            if last and folder.read_record()["run_id"] not in self._run_ids:
                raise HintRLError(f"{folder.path} holds another run. Choose a new folder, or load_model from that one.")
            if step <= last:
                raise HintRLError(f"The step must be above {last}, which {folder.path} has reached. It is {step}.")
            if not last:
                builder = self._builder
                self._run_ids.add(
                    folder.write_record(builder.stored_keys, builder.fingerprints, **builder.stored_choices)
                )
                self._builder.write_model(folder, state)
            earlier = checkpoints.read_progress(folder.checkpoints, last) if last else Progress()
            settings = settings_from(CheckpointSettings, self.config.checkpoint)
            with CheckpointWriter(folder.checkpoints, settings) as writer:
                progress = Progress(step, best_step=earlier.best_step, best_accuracy=earlier.best_accuracy)
                writer.save(state.checkpoint_items(), progress)
        return folder.path

    @property
    def _builder(self) -> Builder:
        assert self._own_builder, "only process 0 runs a command"
        return self._own_builder

    @cached_property
    def _actor(self) -> Actor:
        grader = open_grader(self.config)
        weakref.finalize(self, grader.close)
        weakref.finalize(self, self._builder.close)
        paging = self._builder.paging(training=self._trainable)
        return self._builder.actor(grader, paging=paging, training=self._trainable)

    def _prompt(self, given: Asked) -> Prompt:
        if isinstance(given, str):
            return Prompt(Problem.of_text(given))
        return given if isinstance(given, Prompt) else Prompt(given)

    def _tokens(self, response: Rollout | str | Sequence[int]) -> tuple[int, ...]:
        if isinstance(response, Rollout):
            return response.tokens
        if isinstance(response, str):
            return tuple(self._builder.prompter.tokenizer.encode_response(response))
        if not all(0 <= token < self._builder.support for token in response):
            raise HintRLError(f"A response's token ids must lie between 0 and {self._builder.support - 1}.")
        return tuple(map(int, response))

    def _check_context(self, prompt: Prompt, response_tokens: int) -> None:
        if (needed := len(self._builder.prompter.tokens(prompt)) + response_tokens) > self._builder.spec.context:
            raise HintRLError(
                f"Problem {prompt.problem.id} and its response take {needed} tokens, "
                f"and the model's context is {self._builder.spec.context}."
            )


@hosts.command
def load_model(
    config: storage.Name | ConfigDict, overrides: Mapping[str, Any] | None = None, trainable: bool = True
) -> tuple[Model, TrainState]:
    """A model on the config's mesh, and its weights.

    `config` is a recipe or a loaded config; a model's folder or hub id; or a workdir (`DIR`, `DIR@STEP`, `DIR@best`),
    which brings its own config and its optimiser's state. Without `trainable`, only the weights are loaded.
    """
    show_logs()
    overrides = dict(overrides or {})
    name = "" if isinstance(config, ConfigDict) else str(config)
    workdir = None
    step = 0
    run_id = ""
    if name and not is_recipe(name):
        source = open_model(name)
        if source.step is None:
            config = resolve_config("base", {"model.dtype": "auto", **source.settings, "model.path": name})
        else:
            workdir = split_step(name)[0]
            step = source.step
            config = unflatten(workdir.read_record()["config"])
            run_id = workdir.read_record()["run_id"]
            if not trainable:
                overrides = {"model.path": source.name, "lora.rank": 0, **overrides}
    resolved = resolve_config(config if isinstance(config, ConfigDict) else name, overrides)
    check_config(resolved, required="model.path")
    builder = builder_for(resolved, resuming=workdir, training=trainable).precompiled(trainable, hints=False)
    state = (
        builder.load_state(workdir, step) if trainable else TrainState(builder.rule, {}, None, builder.load_weights())
    )
    return Model(resolved, step, builder, run_id, trainable), state
