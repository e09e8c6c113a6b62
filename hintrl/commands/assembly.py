"""Builds the model, the actor and the update that a config describes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from hintrl import ladder, storage
from hintrl.commands.teachers import assemble_teacher, has_local_teacher, local_teacher_config, plain_tutoring
from hintrl.config.settings import loss_settings, settings_from
from hintrl.configs.backbones.sizes import SIZES
from hintrl.errors import HintRLError
from hintrl.grading.grader import Grader
from hintrl.learning.batches import Batcher
from hintrl.learning.optimizer import Optimizer
from hintrl.learning.packing import Packer
from hintrl.learning.scoring import Policy
from hintrl.learning.update import Rule
from hintrl.model import hub, paged
from hintrl.model.decoder import Decoder
from hintrl.model.lora import Lora
from hintrl.model.products import fastest_dtype
from hintrl.model.spec import ModelSpec, read_spec, with_overrides
from hintrl.parallel.layout import Layout, make_layout
from hintrl.planning import memory
from hintrl.planning.phases import Run
from hintrl.plugins import load_function
from hintrl.records import Prompt
from hintrl.rollouts.actor import Actor
from hintrl.rollouts.model_teacher import ModelTeacher
from hintrl.rollouts.services import RolloutSettings, Services
from hintrl.rollouts.tutoring import Tutoring
from hintrl.run.sources import ModelSource, open_model
from hintrl.run.workdir import Workdir
from hintrl.sampling.engine import DecodeRule, Engine
from hintrl.sampling.sampler import Paging, Sampler
from hintrl.sampling.stops import StopStrings
from hintrl.teaching.teacher import POLICY
from hintrl.text.prompts import Prompter, PromptSettings
from hintrl.text.tokenizer import Tokenizer


class Sizes(NamedTuple):
    """What suits a kind of device, on each shard."""

    buffer_tokens: int
    most_slots: int
    page_tokens: int
    prefill_tokens: int


ON_CPU, ON_ACCELERATOR = Sizes(1152, 64, 32, 512), Sizes(8192, 512, 64, 2048)


@dataclass(frozen=True)
class Blueprint:
    """What fixes the compiled programs. It needs no file of the model, so `hintrl plan` builds the same ones."""

    config: ConfigDict
    spec: ModelSpec
    layout: Layout
    capacity: float  # bytes on one device
    support: int
    stop_ids: tuple[int, ...]  # the first ends supplied text

    @property
    def model(self) -> Decoder:
        section = self.config.model
        splash = section.attention == "splash" or (section.attention == "auto" and self.layout.platform == "tpu")
        kernel = splash and self.layout.platform == "tpu" and self.spec.head_width % paged.TPU_LANES == 0
        lora = settings_from(Lora, self.config.lora) if self.config.lora.rank else None
        dtype = fastest_dtype(self.layout.platform) if section.dtype == "auto" else section.dtype
        return Decoder(
            self.spec, self.layout, self.support, dtype, section.remat, section.remat_policy, splash, kernel, lora
        )

    @property
    def policy(self) -> Policy:
        return Policy(self.model, self.config.rollout.temperature, self.config.optim.logit_chunk)

    @functools.cached_property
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
        size = optim.buffer_tokens or min(self._sizes.buffer_tokens, groups * (prompt + rows * rollout.max_new_tokens))
        return Packer(shards, size, prompt + rollout.max_new_tokens)

    def batcher(self, tokens_of: Callable[[Prompt], tuple[int, ...]]) -> Batcher:
        rollout = self.config.rollout
        return Batcher(self.packer, tokens_of, self._groups_per_update, rollout.group_size, rollout.max_new_tokens)

    @property
    def _groups_per_update(self) -> int:
        return -(-self.config.rollout.problems_per_step // self.config.optim.updates_per_batch)

    @property
    def _sizes(self) -> Sizes:
        return ON_CPU if self.layout.platform == "cpu" else ON_ACCELERATOR

    @property
    def engine(self) -> Engine:
        rollout = self.config.rollout
        rule = DecodeRule(rollout.chunk_tokens, rollout.top_k, rollout.top_p, self.stop_ids)
        return Engine(self.model.clone(layout=self.layout.for_decoding(), remat=False), rule)

    def paging(self, training: bool = False, teacher: "Blueprint | None" = None) -> Paging:
        """Unless it is set, the pool takes what the weights, the optimiser and a local teacher leave."""
        config, rollout, sizes, shards = (
            self.config,
            self.config.rollout,
            self._sizes,
            paged.shards_of(self.spec, self.layout),
        )
        rows = ladder.next_power_of_two(-(-rollout.problems_per_step // shards) * rollout.group_size)
        slots, page = rollout.slots or min(rows, sizes.most_slots), sizes.page_tokens
        longest = config.prompt.max_tokens + max(rollout.max_new_tokens, config.eval.max_new_tokens)
        prefill_pages = min(sizes.prefill_tokens // page, slots * -(-longest // page))
        paging = Paging(shards, slots, -(-rollout.pool_tokens // page), page, prefill_pages, longest)
        if rollout.pool_tokens:
            return paging
        taken = memory.bytes_of(
            memory.decode_copies(self.rule) if training else memory.abstract_weights(self.engine.model)
        )
        taken += memory.trainer_bytes(self.rule) if training else 0
        if teacher:
            model = teacher.engine.model
            taken += memory.bytes_of((memory.abstract_weights(model), memory.abstract_pool(model, teacher.paging())))
        return replace(paging, pages=memory.pages_that_fit(self.engine.model, paging, self.capacity, taken))


@dataclass(frozen=True)
class Assembly(Blueprint):
    """A model that has been found and checked against a config. No weight is loaded yet."""

    source: ModelSource
    prompter: Prompter

    @functools.cached_property
    def teacher(self) -> "Assembly | None":
        return assemble_teacher(self.config) if has_local_teacher(self.config) else None

    def actor(self, grader: Grader, tutoring: Tutoring | None = None, paging: Paging | None = None) -> Actor:
        """Without `tutoring` it has no teacher. With it, it also gets the config's teacher that needs a device."""
        config, strings = self.config, self.config.rollout.stop_strings
        paging = paging or self.paging(teacher=self.teacher if tutoring else None)
        sampler = Sampler(
            self.engine, paging, StopStrings(strings, self.prompter.tokenizer.decode) if strings else None
        )
        if tutoring is None:
            tutoring = plain_tutoring(config, grader)
        elif self.teacher:
            tutoring = self.teacher.as_teacher(tutoring)
        elif config.teacher.model == POLICY and not config.teacher.url:
            teacher = ModelTeacher(sampler, self.prompter, config.teacher.max_prompt_tokens)
            tutoring = replace(tutoring, teacher=teacher.reply)
        return Actor(Services(sampler, self.prompter, grader, tutoring, rollout_settings(config), self.stop_ids[0]))

    def as_teacher(self, tutoring: Tutoring) -> Tutoring:
        """Loads this model's weights, and makes it the teacher."""
        sampler, limit = Sampler(self.engine, self.paging()), self.config.prompt.max_tokens
        sampler.use(self.source.load_params(self.layout.for_decoding(), self.model.dtype))
        settings = replace(tutoring.settings, max_prompt_tokens=limit)
        return replace(tutoring, settings=settings, teacher=ModelTeacher(sampler, self.prompter, limit).reply)

    def examiner(self, actor: Actor) -> Actor:
        """The same engine, with evaluation's settings."""
        section = self.config.eval
        cap = section.max_new_tokens or self.config.rollout.max_new_tokens
        return actor.with_sampling(section.repeats, section.temperature, cap)


def rollout_settings(config: ConfigDict) -> RolloutSettings:
    chunks = -(-config.teacher.wait_tokens // config.rollout.chunk_tokens)
    return settings_from(RolloutSettings, config.rollout, drift_chunks=chunks)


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
    return Assembly(
        config, spec, layout, memory.capacity_here(), min(tokenizer.size, spec.vocab), stop_ids, source, prompter
    )


def absent_run(config: ConfigDict, layout: Layout, capacity: float) -> Run:
    """The parts of a run, with no file of its model but the config."""
    sizes, teacher = _spec(config.model.path, config.model.context, config.model.rope_theta), None
    check_lengths(config, sizes)
    # No tokenizer is at hand. One id beyond the support keeps the mask on the logits in the program.
    policy = Blueprint(config, sizes, layout, capacity, sizes.vocab - 1, (0,))
    if has_local_teacher(config):
        sizes = _spec(config.teacher.model)
        teacher = Blueprint(local_teacher_config(config, sizes.context), sizes, layout, capacity, sizes.vocab - 1, (0,))
    sampler = Sampler(policy.engine, policy.paging(True, teacher))
    return Run(
        policy.rule,
        policy.batcher(lambda prompt: ()),
        sampler,
        Sampler(teacher.engine, teacher.paging()) if teacher else None,
    )


def _spec(name: str, context: int = 0, rope_theta: float = 0.0) -> ModelSpec:
    """A folder needs only its config.json."""
    if name in SIZES or hub.is_hub_id(name):
        described = SIZES.get(name) or hub.fetch_config(name)
    elif (file := storage.locate(name) / "config.json").exists() and not Workdir(name).holds_run:
        described = storage.read_json(file)
    else:
        described = open_model(name).config
    return read_spec(with_overrides(described, context, rope_theta))
