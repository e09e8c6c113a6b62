"""The programs and sizes that a config describes, for devices that need not be present."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from hintrl.errors import HintRLError
from hintrl.keys import RolloutSettings, settings_from
from hintrl.methods.declarations import Declaration, declaration_of
from hintrl.model.attention import views
from hintrl.model.attention.autotune import Chosen
from hintrl.model.attention.kernels import Kernels, usual_kernels
from hintrl.model.decoder import Decoder
from hintrl.model.grouped.choice import grouped_kernel_for
from hintrl.model.grouped.kernels import GroupedKernel
from hintrl.model.lora import Lora
from hintrl.model.matmul import fastest_dtype
from hintrl.model.spec import ModelSpec
from hintrl.parallel.layout import Layout
from hintrl.planning import memory
from hintrl.records import Prompt
from hintrl.rl.hooks import WithHooks
from hintrl.rl.objective import builtin_loss
from hintrl.rl.spec import LossSpec
from hintrl.rl.tracing import traced
from hintrl.rollouts.scheduler import Delays
from hintrl.sampling.engine import DecodeRule, Engine
from hintrl.sampling.inputs import Paging
from hintrl.support import buckets
from hintrl.support.plugins import load_function
from hintrl.training.batches import Batcher
from hintrl.training.guide import Guide
from hintrl.training.optimizer import Optimizer
from hintrl.training.packing import Packer
from hintrl.training.policy import Policy
from hintrl.training.state import Rule

BUILT_IN = Declaration(zero_without_advantage=True, rowwise=True)  # its KL and entropy terms are counted apart


class DeviceSizes(NamedTuple):
    """What suits a kind of device, on each shard."""

    buffer_tokens: int
    most_slots: int
    page_tokens: int
    prefill_tokens: int


DEVICE_SIZES = {
    "cpu": DeviceSizes(buffer_tokens=1152, most_slots=64, page_tokens=32, prefill_tokens=256),
    "gpu": DeviceSizes(buffer_tokens=8192, most_slots=512, page_tokens=64, prefill_tokens=2048),
    "tpu": DeviceSizes(buffer_tokens=8192, most_slots=512, page_tokens=128, prefill_tokens=2048),
}


@dataclass(frozen=True)
class RunSpec:
    """What fixes a run's compiled programs. It needs no file of the model, so `hintrl plan` builds the same ones."""

    config: ConfigDict
    spec: ModelSpec
    layout: Layout
    capacity: float  # bytes on one device
    support: int
    stop_ids: tuple[int, ...]  # the first ends supplied text
    guide_spec: ModelSpec | None = field(default=None, kw_only=True)  # of loss.teacher_model
    judges_bytes: float = field(default=0.0, kw_only=True)  # that local judges take on each device
    kernel_choices: Mapping[str, Chosen] = field(default_factory=dict, kw_only=True)  # from checks on real devices
    grouped_kernel: GroupedKernel | None = field(default=None, kw_only=True)  # in place of one that failed its check

    @property
    def model(self) -> Decoder:
        return self._decoder(self.spec)

    @property
    def dtype(self) -> str:
        asked = self.config.model.dtype
        return fastest_dtype(self.layout.platform) if asked == "auto" else asked

    @property
    def kernels(self) -> Kernels:
        usual = usual_kernels(self.config.model.attention, self.layout, self.dtype, self.spec.heads)
        return usual._replace(**{role: chosen.kernel for role, chosen in self.kernel_choices.items()})

    def _decoder(self, spec: ModelSpec) -> Decoder:
        return Decoder(
            spec,
            self.layout,
            self.support,
            self.dtype,
            remat=self.config.model.remat,
            remat_policy=self.config.model.remat_policy,
            lora=settings_from(Lora, self.config.lora) if self.config.lora.rank else None,
            packed_kernel=self.kernels.packed,
            paged_kernel=self.kernels.paged,
            grouped_kernel=self.grouped_kernel or grouped_kernel_for(self.config.model.attention, self.layout.platform),
        )

    @property
    def policy(self) -> Policy:
        config = self.config
        return Policy(self.model, config.rollout.temperature, config.optim.logit_chunk, None, config.loss.log_entropy)

    @functools.cached_property
    def rule(self) -> Rule:
        optim = self.config.optim
        function = load_function(optim.function, "optim.function") if optim.function else None
        optimizer = settings_from(Optimizer, optim, model=self.model, function=function)
        loss = loss_spec(self.config)
        guide = None if loss.teacher == "none" else Guide(self._decoder(self.guide_spec or self.spec), loss)
        return Rule(replace(self.policy, guide=guide), loss, optimizer)

    @property
    def packer(self) -> Packer:
        longest = self.config.prompt.max_tokens + self.config.rollout.max_new_tokens
        size = self.config.optim.buffer_tokens or self._fitted_buffer_tokens
        return Packer(self.layout.batch_shards, size, longest, self.kernels.packed)

    @property
    def _fitted_buffer_tokens(self) -> int:
        """The device's usual size, or what a whole update needs if that is less."""
        config = self.config
        groups = buckets.ceil_div(self._groups_per_update, self.layout.batch_shards)
        needed = groups * (config.prompt.max_tokens + config.rollout.group_size * config.rollout.max_new_tokens)
        return min(self.device_sizes.buffer_tokens, needed)

    def batcher(self, tokens_of: Callable[[Prompt], tuple[int, ...]]) -> Batcher:
        rollout = self.config.rollout
        return Batcher(self.packer, tokens_of, self._groups_per_update, rollout.group_size, rollout.max_new_tokens)

    @property
    def _groups_per_update(self) -> int:
        return buckets.ceil_div(self.config.rollout.problems_per_step, self.config.optim.updates_per_batch)

    @property
    def device_sizes(self) -> DeviceSizes:
        return DEVICE_SIZES[self.layout.platform]

    @property
    def engine(self) -> Engine:
        rollout = self.config.rollout
        rule = DecodeRule(rollout.chunk_tokens, rollout.top_k, rollout.top_p, self.stop_ids)
        return Engine(self.model.for_decoding(), rule)

    def paging(self, training: bool = False, teacher: "RunSpec | None" = None) -> Paging:
        """The sampler's sizes. Unless it is set, the pool takes what weights, optimiser and a local teacher leave."""
        config = self.config
        rollout = config.rollout
        sizes = self.device_sizes
        shards = views.row_shards(self.layout.for_decoding(), self.spec.heads)
        rows_of_a_step = buckets.ceil_div(rollout.problems_per_step, shards) * rollout.group_size
        slots = rollout.slots or min(buckets.next_power_of_two(rows_of_a_step), sizes.most_slots)
        longest = config.prompt.max_tokens + max(rollout.max_new_tokens, config.eval.max_new_tokens)
        all_slots_pages = slots * buckets.ceil_div(longest, sizes.page_tokens)
        paging = Paging(
            shards=shards,
            slots=slots,
            pages=buckets.ceil_div(rollout.pool_tokens, sizes.page_tokens),
            page_tokens=sizes.page_tokens,
            prefill_pages=min(sizes.prefill_tokens // sizes.page_tokens, all_slots_pages),
            longest=longest,
        )
        model = self.engine.model
        taken = self._bytes_beside_the_pool(training, teacher)
        if not rollout.slots:
            paging = replace(paging, slots=memory.slots_that_fit(model, paging, self.capacity, taken))
        if not rollout.pool_tokens:
            paging = replace(paging, pages=memory.pages_that_fit(model, paging, self.capacity, taken))
        return paging

    def _bytes_beside_the_pool(self, training: bool, teacher: "RunSpec | None") -> float:
        if training:
            taken = memory.trainer_bytes(self.rule) + memory.bytes_of(memory.decode_copies(self.rule))
        else:
            taken = memory.bytes_of(memory.abstract_weights(self.engine.model))
        if teacher:
            taken += memory.sampler_bytes(teacher.engine.model, teacher.paging())
        return taken + self.judges_bytes


def actor_settings(config: ConfigDict) -> dict[str, Any]:
    """The fields of an `Actor` that follow from the config alone."""
    chunk = config.rollout.chunk_tokens
    delays = Delays(
        verdict=buckets.ceil_div(config.reward.wait_tokens, chunk),
        teacher=buckets.ceil_div(config.teacher.wait_tokens, chunk),
        tool=buckets.ceil_div(config.task.wait_tokens, chunk),
    )
    settings = settings_from(RolloutSettings, config.rollout)
    return {"settings": settings, "delays": delays, "drops_leaks": config.leaks.drop}


def model_overrides(config: ConfigDict) -> tuple[int, float, str]:
    return config.model.context, config.model.rope_theta, config.model.rope_scaling


def check_lengths(config: ConfigDict, spec: ModelSpec) -> None:
    for key in ("rollout.max_new_tokens", "eval.max_new_tokens"):
        if config.prompt.max_tokens + config[key] > spec.context:
            room = spec.context - config.prompt.max_tokens
            advice = f"Lower it with --config.{key}={room}." if room > 0 else "Lower both."
            raise HintRLError(
                f"prompt.max_tokens ({config.prompt.max_tokens}) + {key} ({config[key]}) is more than the model's "
                f"context of {spec.context} tokens. {advice}"
            )


def check_guide(config: ConfigDict, spec: ModelSpec, support: int) -> None:
    """Refuses a second model that cannot score every rollout. `support` is how many ids the student may sample."""
    name = f"loss.teacher_model ({config.loss.teacher_model})"
    if spec.vocab < support:
        raise HintRLError(f"{name} has a vocabulary of {spec.vocab} tokens, and the student may sample {support}.")
    longest = config.prompt.max_tokens + config.rollout.max_new_tokens
    if spec.context < longest:
        raise HintRLError(
            f"{name} has a context of {spec.context} tokens, and prompt.max_tokens + rollout.max_new_tokens is "
            f"{longest}. Lower one of them, or take another teacher."
        )


def loss_spec(config: ConfigDict) -> LossSpec:
    def users(key: str) -> Callable[..., Any] | None:
        return load_function(config.loss[key], f"loss.{key}") if config.loss[key] else None

    advantage = users("advantage")
    token_loss = users("token_loss")
    gate = users("gate")
    function = users("function")
    declared = declaration_of(function) if function else BUILT_IN
    if token_loss or gate:
        function = WithHooks(function or builtin_loss, token_loss, gate)
    settings = settings_from(
        LossSpec,
        config.loss,
        advantage=advantage,
        function=function,
        options=tuple(sorted(config.loss.options.items())),
        reads=frozenset(),
        data_names=(),
        optional_data_names=(),
        zero_without_advantage=declared.zero_without_advantage and not token_loss,
        rowwise=declared.rowwise and not token_loss,
        one_advantage_a_row=bool(token_loss),
    )
    if not (advantage or function):
        return settings
    rollouts = config.rollout.group_size
    tokens = config.rollout.max_new_tokens
    # Unequal, so that a result along the wrong axis cannot pass.
    return traced(settings, rollouts, tokens + 1 if tokens == rollouts else tokens)
