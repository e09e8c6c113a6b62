"""Builds the parts of a run from a config and a model's files: its tokenizer, its state, its teacher and its actor."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import jax
from ml_collections import ConfigDict

from hintrl.config import flatten
from hintrl.errors import HintRLError
from hintrl.grading.grader import Grader
from hintrl.keys import PromptSettings, TeacherSettings, settings_from
from hintrl.model import placement
from hintrl.model.spec import Params
from hintrl.parallel.layout import Layout
from hintrl.planning import memory, meshes, self_check
from hintrl.planning.absent import judges_bytes
from hintrl.planning.run_spec import RunSpec, actor_settings, check_guide, check_lengths, model_overrides
from hintrl.records import Problem
from hintrl.rollouts.actor import Actor
from hintrl.rollouts.environment import World
from hintrl.rollouts.hint_service import (
    HintService,
    Replier,
    is_local_model,
    leak_check_alone,
    local_model_config,
    teacher_of,
)
from hintrl.rollouts.judge import judges_of, open_judge
from hintrl.rollouts.model_teacher import ModelTeacher
from hintrl.rollouts.tasks import check_rewards, framings_of, grader_of, toolkits_of
from hintrl.rollouts.toolkit import Toolkit
from hintrl.rollouts.waits import ScoringQueue
from hintrl.sampling.inputs import Paging
from hintrl.sampling.sampler import Sampler
from hintrl.sampling.stops import StopStrings
from hintrl.support import storage
from hintrl.support.credentials import hidden_in_config
from hintrl.support.logs import log
from hintrl.teaching.teacher import POLICY
from hintrl.text.prompts import Prompter
from hintrl.text.tokenizer import Tokenizer
from hintrl.training.guide import copy_of
from hintrl.training.optimizer import initial_adapters, initial_state
from hintrl.training.state import TrainState, read_state
from hintrl.workdir import checkpoints
from hintrl.workdir.files import Workdir
from hintrl.workdir.models import ModelSource, open_model


@dataclass(frozen=True)
class Builder(RunSpec):
    """A model that has been found and checked against a config. No weight is loaded yet."""

    source: ModelSource
    prompter: Prompter
    toolkits: Mapping[str, Toolkit]  # of the sources whose rollouts are episodes
    guide_source: ModelSource | None = None  # of loss.teacher_model

    @functools.cached_property
    def teacher(self) -> "Builder | None":
        settings = teacher_of(self.config)
        return local_builder_for(self.config, settings, "teacher") if is_local_model(settings) else None

    def precompiled(self, training: bool, hints: bool = True) -> "Builder":
        """This builder, once its programs are known to compile and to fit. With `hints`, a local teacher's must too."""
        return self_check.precompiled(self, training, self.teacher if hints else None)

    def check_tasks(self, problems: Sequence[Problem]) -> None:
        """Refuses problems whose episodes could not be played."""
        for source, toolkit in self.toolkits.items():
            its_own = [problem for problem in problems if problem.source == source]
            if its_own:
                toolkit.check(its_own)
                with closing(World(toolkit)) as world:
                    world.check_environment()

    def close(self) -> None:
        """Closes the tasks' environments, and ends their workers."""
        for toolkit in self.toolkits.values():
            toolkit.close()

    def load_weights(self) -> Params:
        """The model's weights for sampling and scoring alone, in the form that a sampler uses without a copy."""
        model = self.engine.model
        return placement.move_for(model, self.source.load_params(model.layout, model.dtype, by_layer=True))

    def load_state(self, workdir: Workdir | None = None, step: int = 0) -> TrainState:
        """The start of a run, or the checkpoint of that `step`."""
        rule = self.rule
        model = self.model
        if workdir and step:
            params, optimizer_state, guide = read_state(workdir.checkpoints, step, rule)
        else:
            seed = self.config.seed % 2**31
            params = initial_adapters(model, seed) if model.lora else self.source.load_params(self.layout)
            optimizer_state = initial_state(rule.optimizer, params)
            guide = copy_of(model, params) if rule.loss.guide_moves else {}
        if self.guide_source:
            guide = self.guide_source.load_params(self.layout, model.dtype)
        needs_initial = model.lora or rule.loss.needs_initial
        initial = self.source.load_params(self.layout, model.dtype) if needs_initial else {}
        return TrainState(rule, params, optimizer_state, initial, guide)

    @property
    def stored_keys(self) -> dict[str, Any]:
        """The config as a workdir keeps it."""
        return hidden_in_config({**flatten(self.config), "model.dtype": self.model.dtype})

    @property
    def stored_choices(self) -> dict[str, Any]:
        """What was chosen for these devices, which a resumed run keeps."""
        return {
            "kernels": {role: chosen.as_json() for role, chosen in self.kernel_choices.items()},
            "meshes": meshes.record_of(self.layout, meshes.devices_here()),
        }

    @property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprint of each model, by the key that names it."""
        sources = {"model.path": self.source, "loss.teacher_model": self.guide_source}
        return {key: source.fingerprint for key, source in sources.items() if source}

    def write_model(self, workdir: Workdir, state: TrainState) -> None:
        """What a workdir needs once, beside its checkpoints."""
        self.source.write_description(workdir.model, self.prompter.tokenizer)
        if self.model.lora:
            checkpoints.write_frozen(workdir.frozen, state.initial)

    def actor(
        self,
        grader: Grader,
        hint_service: HintService | None = None,
        paging: Paging | None = None,
        training: bool = False,
    ) -> Actor:
        """Without `hint_service` it has no teacher. With it, it also gets the config's teacher that needs a device.

        For `training`, its rollouts keep their routes.
        """
        config = self.config
        strings = self.config.rollout.stop_strings
        paging = paging or self.paging(teacher=self.teacher if hint_service else None)
        stops = StopStrings(strings, self.prompter.tokenizer.decode) if strings else None
        sampler = Sampler(self.engine, paging, stops, keeps_routes=training and config.loss.replay_routes)
        if hint_service is None:
            hint_service = leak_check_alone(config, grader)
        elif self.teacher:
            hint_service = self.teacher.as_teacher(hint_service)
        elif config.teacher.model == POLICY and not config.teacher.url:
            teacher = ModelTeacher(sampler, self.prompter, config.teacher.max_prompt_tokens)
            hint_service = replace(hint_service, teacher=teacher.reply)
        return Actor(
            sampler=sampler,
            **actor_settings(config),
            message_chars=hint_service.message_chars,
            scoring=ScoringQueue(sampler),
            prompter=self.prompter,
            grader=grader,
            hint_service=hint_service,
            end_token=self.stop_ids[0],
            toolkits=self.toolkits,
        )

    def as_teacher(self, hint_service: HintService) -> HintService:
        """Loads this model's weights, and makes it the teacher."""
        settings = replace(hint_service.settings, max_prompt_tokens=self.config.prompt.max_tokens)
        return replace(hint_service, settings=settings, teacher=self.replier("teacher"))

    def replier(self, role: str) -> Replier:
        """Loads this model's weights, to reply to messages as a teacher or a judge."""
        builder = self.precompiled(training=False)
        sampler = Sampler(builder.engine, builder.paging())
        sampler.use(builder.load_weights())
        return ModelTeacher(sampler, self.prompter, self.config.prompt.max_tokens, role).reply

    def evaluation_actor(self, actor: Actor) -> Actor:
        """The same engine, with evaluation's settings."""
        section = self.config.eval
        cap = section.max_new_tokens or self.config.rollout.max_new_tokens
        return actor.with_sampling(section.repeats, section.temperature, cap)


def plain_dtype() -> str:
    """The dtype for scoring a model or asking it for text, where no recipe says.

    A CPU then agrees with transformers.
    """
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def builder_for(
    config: ConfigDict, source: ModelSource | None = None, resuming: Workdir | None = None, training: bool = True
) -> Builder:
    """The config's model, on meshes and with kernels that suit these devices, or that the run had before."""
    record = resuming.read_record() if resuming and resuming.holds_run else {}
    devices = meshes.devices_here()
    kept = meshes.stored_meshes(config, devices, record.get("meshes", {})) if training else None
    builder = _opened(config, devices.layout(kept or meshes.configured_meshes(config, devices)), source, resuming)
    builder = replace(builder, judges_bytes=judges_bytes(builder, devices))
    if not kept:
        builder = meshes.with_chosen_meshes(builder, devices, training, lambda: builder.teacher)
    return self_check.with_chosen_kernels(builder, record.get("kernels", {}))


def open_grader(config: ConfigDict) -> Grader:
    """The config's grader, with its judges. Close it after use."""
    check_rewards(config)

    def load(settings: TeacherSettings) -> Replier:
        return local_builder_for(config, settings, "judge").replier("judge")

    with ExitStack() as on_failure:
        judges = {}
        for name, settings in judges_of(config).items():
            judges[name] = open_judge(config, settings, functools.partial(load, settings))
            on_failure.callback(judges[name].close)
        grader = grader_of(config, judges)
        on_failure.pop_all()
    return grader


def local_builder_for(config: ConfigDict, settings: TeacherSettings, role: str) -> Builder:
    """The local model that those settings name, as the config's teacher or judge."""
    source = open_model(settings.model)
    own_config = local_model_config(config, settings, role, source.spec.context)
    devices = meshes.devices_here()
    builder = _opened(own_config, devices.layout(meshes.configured_meshes(own_config, devices)), source, None)
    return self_check.with_chosen_kernels(meshes.with_leanest_mesh(builder, devices), {})


def _opened(config: ConfigDict, layout: Layout, source: ModelSource | None, resuming: Workdir | None) -> Builder:
    source = source or open_model(config.model.path, *model_overrides(config))
    if resuming and checkpoints.saved_steps(resuming.checkpoints):  # its checkpoints have a head, or lack one
        tied = bool(storage.read_json(resuming.model / "config.json").get("tie_word_embeddings"))
        source = replace(source, config={**source.config, "tie_word_embeddings": tied})
    spec = source.spec
    check_lengths(config, spec)

    tokenizer = Tokenizer.load(source.folder)
    stop_ids = source.stop_ids(tokenizer, config.prompt.chat_template, config.rollout.stop_ids)
    if not stop_ids:
        raise HintRLError("The model names no token that ends a response. Set rollout.stop_ids.")
    if max(stop_ids) >= spec.vocab:
        raise HintRLError(f"rollout.stop_ids has {max(stop_ids)}, but the model has only {spec.vocab} tokens.")
    if tokenizer.inner.vocab_size > spec.vocab:
        raise HintRLError(f"The tokenizer has {tokenizer.size} tokens, but the model has only {spec.vocab}.")
    toolkits = toolkits_of(config)
    prompter = Prompter(tokenizer, settings_from(PromptSettings, config.prompt), framings_of(config, toolkits))
    if any(toolkit.schemas for toolkit in toolkits.values()) and not prompter.chat.own_syntax:
        log.warning(
            "The model's chat template has no form for tools that hintrl can read, so they are described and called "
            "in the default format, which docs/tasks.md shows."
        )
    support = min(tokenizer.size, spec.vocab)
    guide_source = _guide_source(config, tokenizer, support)
    return Builder(
        config=config,
        spec=spec,
        layout=layout,
        capacity=memory.capacity_here(),
        support=support,
        stop_ids=stop_ids,
        source=source,
        prompter=prompter,
        toolkits=toolkits,
        guide_source=guide_source,
        guide_spec=guide_source.spec if guide_source else None,
    )


def _guide_source(config: ConfigDict, tokenizer: Tokenizer, support: int) -> ModelSource | None:
    if config.loss.teacher != "model":
        return None
    second = open_model(config.loss.teacher_model)
    theirs = Tokenizer.load(second.folder).inner.get_vocab()
    if not tokenizer.inner.get_vocab().items() <= theirs.items():  # it may have more
        raise HintRLError(f"loss.teacher_model ({second.name}) has another tokenizer, so it cannot score our tokens.")
    check_guide(config, second.spec, support)
    return second
