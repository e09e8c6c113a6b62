"""Builds the model, the actor and the update that a config describes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
from ml_collections import ConfigDict

from hintrl.commands.teachers import assemble_teacher, has_local_teacher, plain_tutoring
from hintrl.config.settings import loss_settings, settings_from
from hintrl.errors import HintRLError
from hintrl.grading.grader import Grader
from hintrl.learning.batches import Batcher
from hintrl.learning.optimizer import Optimizer
from hintrl.learning.packing import Packer
from hintrl.learning.scoring import Policy
from hintrl.learning.update import Rule
from hintrl.model import hub
from hintrl.model.decoder import Decoder
from hintrl.model.lora import Lora
from hintrl.model.products import fastest_dtype
from hintrl.model.spec import ModelSpec
from hintrl.parallel.layout import Layout, make_layout
from hintrl.plugins import load_function
from hintrl.records import Prompt
from hintrl.rollouts.actor import Actor
from hintrl.rollouts.model_teacher import ModelTeacher
from hintrl.rollouts.services import RolloutSettings, Services
from hintrl.rollouts.tutoring import Tutoring
from hintrl.run.sources import ModelSource, open_model
from hintrl.sampling.sampler import Sampler, SamplerSettings
from hintrl.sampling.stops import StopStrings
from hintrl.teaching.teacher import POLICY
from hintrl.text.prompts import Prompter, PromptSettings
from hintrl.text.tokenizer import Tokenizer

CPU_BUFFER_TOKENS, ACCELERATOR_BUFFER_TOKENS = 1152, 8192


@dataclass(frozen=True)
class Blueprint:
    """What fixes the compiled programs. It needs no file of the model, so `hintrl plan` builds the same ones."""

    config: ConfigDict
    spec: ModelSpec
    layout: Layout
    support: int
    stop_ids: tuple[int, ...]  # the first ends supplied text

    @property
    def model(self) -> Decoder:
        section = self.config.model
        splash = section.attention == "splash" or (section.attention == "auto" and self.layout.platform == "tpu")
        lora = settings_from(Lora, self.config.lora) if self.config.lora.rank else None
        dtype = fastest_dtype(self.layout.platform) if section.dtype == "auto" else section.dtype
        return Decoder(self.spec, self.layout, self.support, dtype, section.remat, section.remat_policy, splash, lora)

    @property
    def policy(self) -> Policy:
        return Policy(self.model, self.config.rollout.temperature, self.config.optim.logit_chunk)

    @property
    def rule(self) -> Rule:
        optim = self.config.optim
        function = load_function(optim.function, "optim.function") if optim.function else None
        optimizer = settings_from(Optimizer, optim, model=self.model, function=function)
        return Rule(self.policy, loss_settings(self.config), optimizer)

    @property
    def packer(self) -> Packer:
        """Unless it is set, a buffer is no larger than a whole update needs, or than the retired keys allowed."""
        optim, rollout, shards = self.config.optim, self.config.rollout, self.layout.batch_shards
        prompt, groups, rows = self.config.prompt.max_tokens, -(-self._groups_per_update // shards), rollout.group_size
        if optim.micro_batch_rows:
            groups, rows = optim.micro_batch_groups, optim.micro_batch_rows
        usual = CPU_BUFFER_TOKENS if self.layout.platform == "cpu" else ACCELERATOR_BUFFER_TOKENS
        size = optim.buffer_tokens or min(usual, groups * (prompt + rows * rollout.max_new_tokens))
        return Packer(shards, size, prompt + rollout.max_new_tokens)

    def batcher(self, tokens_of: Callable[[Prompt], tuple[int, ...]]) -> Batcher:
        rollout = self.config.rollout
        return Batcher(self.packer, tokens_of, self._groups_per_update, rollout.group_size, rollout.max_new_tokens)

    @property
    def _groups_per_update(self) -> int:
        return -(-self.config.rollout.problems_per_step // self.config.optim.updates_per_batch)

    def sampler(self, stop_strings: StopStrings | None = None) -> Sampler:
        limit = self.config.prompt.max_tokens
        settings = settings_from(SamplerSettings, self.config.rollout, max_prompt_tokens=limit, stop_ids=self.stop_ids)
        return Sampler(self.model.clone(layout=self.layout.for_decoding(), remat=False), settings, stop_strings)


@dataclass(frozen=True)
class Assembly(Blueprint):
    """A model that has been found and checked against a config. No weight is loaded yet."""

    source: ModelSource
    prompter: Prompter

    def actor(self, grader: Grader, tutoring: Tutoring | None = None) -> Actor:
        """Without `tutoring` it has no teacher. With it, it also gets the config's teacher that needs a device."""
        config, strings = self.config, self.config.rollout.stop_strings
        sampler = self.sampler(StopStrings(strings, self.prompter.tokenizer.decode) if strings else None)
        if tutoring is None:
            tutoring = plain_tutoring(config, grader)
        elif has_local_teacher(config):
            tutoring = assemble_teacher(config).as_teacher(tutoring)
        elif config.teacher.model == POLICY and not config.teacher.url:
            teacher = ModelTeacher(sampler, self.prompter, config.teacher.max_prompt_tokens)
            tutoring = replace(tutoring, teacher=teacher.reply)
        settings = settings_from(RolloutSettings, config.rollout)
        return Actor(Services(sampler, self.prompter, grader, tutoring, settings, self.stop_ids[0]))

    def as_teacher(self, tutoring: Tutoring) -> Tutoring:
        """Loads this model's weights, and makes it the teacher."""
        sampler, limit = self.sampler(), self.config.prompt.max_tokens
        sampler.use(self.source.load_params(sampler.model.layout, self.model.dtype))
        settings = replace(tutoring.settings, max_prompt_tokens=limit)
        return replace(tutoring, settings=settings, teacher=ModelTeacher(sampler, self.prompter, limit).reply)

    def examiner(self, actor: Actor) -> Actor:
        """The same sampler, with evaluation's settings."""
        section = self.config.eval
        cap = section.max_new_tokens or self.config.rollout.max_new_tokens
        return actor.with_sampling(section.repeats, section.temperature, cap)


def plain_dtype() -> str:
    """For scoring a model or asking it for text, where no recipe says. A CPU then agrees with transformers."""
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def check_lengths(config: ConfigDict, spec: ModelSpec) -> None:
    for key in ("rollout.max_new_tokens", "eval.max_new_tokens"):
        if config.prompt.max_tokens + config[key] > spec.context:
            raise HintRLError(
                f"prompt.max_tokens ({config.prompt.max_tokens}) + {key} ({config[key]}) is more than the model's "
                f"context of {spec.context} tokens. Lower one of them, or set model.context and model.rope_theta."
            )


def assemble(config: ConfigDict, source: ModelSource | None = None) -> Assembly:
    layout = make_layout(config.mesh.fsdp, config.mesh.tensor)
    source = source or open_model(config.model.path, config.model.context, config.model.rope_theta)
    spec = source.spec
    check_lengths(config, spec)

    tokenizer = Tokenizer.load(source.folder)
    named = [tokenizer.eos_id, *hub.stop_ids(source.folder)]
    own_stops = [token for token in named if token is not None and token < spec.vocab]
    stop_ids = tuple(dict.fromkeys([*own_stops, *config.rollout.stop_ids]))
    if not stop_ids:
        raise HintRLError("The model names no token that ends a response. Set rollout.stop_ids.")
    if max(stop_ids) >= spec.vocab:
        raise HintRLError(f"rollout.stop_ids has {max(stop_ids)}, but the model has only {spec.vocab} tokens.")
    if tokenizer.inner.vocab_size > spec.vocab:
        raise HintRLError(f"The tokenizer has {tokenizer.size} tokens, but the model has only {spec.vocab}.")
    prompter = Prompter(tokenizer, settings_from(PromptSettings, config.prompt))
    return Assembly(config, spec, layout, min(tokenizer.size, spec.vocab), stop_ids, source, prompter)
