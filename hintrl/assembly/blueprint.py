"""The programs and sizes that a config describes, for a mesh that may be absent."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ml_collections import ConfigDict

from hintrl.assembly.settings import loss_settings, settings_from
from hintrl.costs import memory
from hintrl.errors import HintRLError
from hintrl.learning.batches import Batcher
from hintrl.learning.guide import Guide
from hintrl.learning.optimizer import Optimizer
from hintrl.learning.packing import Packer
from hintrl.learning.scoring import Policy
from hintrl.learning.update import Rule
from hintrl.model.attention import views
from hintrl.model.attention.kernels import Kernels, usual_kernels
from hintrl.model.decoder import Decoder
from hintrl.model.lora import Lora
from hintrl.model.products import fastest_dtype
from hintrl.model.spec import ModelSpec
from hintrl.parallel.layout import Layout
from hintrl.records import Prompt
from hintrl.rollouts.runner import RolloutSettings
from hintrl.rollouts.scheduler import Delays
from hintrl.sampling.engine import DecodeRule, Engine
from hintrl.sampling.inputs import Paging
from hintrl.support import ladder
from hintrl.support.plugins import load_function
from hintrl.tuning.choice import Chosen


class DeviceSizes(NamedTuple):
    """What suits a kind of device, on each shard."""

    buffer_tokens: int
    most_slots: int
    page_tokens: int
    prefill_tokens: int


DEVICE_SIZES = {
    "cpu": DeviceSizes(buffer_tokens=1152, most_slots=64, page_tokens=32, prefill_tokens=512),
    "gpu": DeviceSizes(buffer_tokens=8192, most_slots=512, page_tokens=64, prefill_tokens=2048),
    "tpu": DeviceSizes(buffer_tokens=8192, most_slots=512, page_tokens=128, prefill_tokens=2048),
}


@dataclass(frozen=True)
class Blueprint:
    """What fixes the compiled programs. It needs no file of the model, so `hintrl plan` builds the same ones."""

    config: ConfigDict
    spec: ModelSpec
    layout: Layout
    capacity: float  # bytes on one device
    support: int
    stop_ids: tuple[int, ...]  # the first ends supplied text
    guide_spec: ModelSpec | None = field(default=None, kw_only=True)  # of loss.teacher_model
    kernel_choices: Mapping[str, Chosen] = field(default_factory=dict, kw_only=True)  # from checks on real devices

    @property
    def model(self) -> Decoder:
        return self._decoder(self.spec)

    @property
    def dtype(self) -> str:
        asked = self.config.model.dtype
        return fastest_dtype(self.layout.platform) if asked == "auto" else asked

    @property
    def kernels(self) -> Kernels:
        usual = usual_kernels(self.config.model.attention, self.layout.platform, self.dtype)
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
        loss = loss_settings(self.config)
        guide = None if loss.teacher == "none" else Guide(self._decoder(self.guide_spec or self.spec), loss)
        return Rule(replace(self.policy, guide=guide), loss, optimizer)

    @property
    def packer(self) -> Packer:
        longest = self.config.prompt.max_tokens + self.config.rollout.max_new_tokens
        size = self.config.optim.buffer_tokens or self._fitted_buffer_tokens
        return Packer(self.layout.batch_shards, size, longest, self.kernels.packed)

    @property
    def _fitted_buffer_tokens(self) -> int:
        """No more than a whole update needs, or than the retired keys allowed."""
        config = self.config
        groups = ladder.parts(self._groups_per_update, self.layout.batch_shards)
        rows = config.rollout.group_size
        if config.optim.micro_batch_rows:
            groups = config.optim.micro_batch_groups
            rows = config.optim.micro_batch_rows
        needed = groups * (config.prompt.max_tokens + rows * config.rollout.max_new_tokens)
        return min(self.device_sizes.buffer_tokens, needed)

    def batcher(self, tokens_of: Callable[[Prompt], tuple[int, ...]]) -> Batcher:
        rollout = self.config.rollout
        return Batcher(self.packer, tokens_of, self._groups_per_update, rollout.group_size, rollout.max_new_tokens)

    @property
    def _groups_per_update(self) -> int:
        return ladder.parts(self.config.rollout.problems_per_step, self.config.optim.updates_per_batch)

    @property
    def device_sizes(self) -> DeviceSizes:
        return DEVICE_SIZES[self.layout.platform]

    @property
    def engine(self) -> Engine:
        rollout = self.config.rollout
        rule = DecodeRule(rollout.chunk_tokens, rollout.top_k, rollout.top_p, self.stop_ids)
        return Engine(self.model.for_decoding(), rule)

    def paging(self, training: bool = False, teacher: "Blueprint | None" = None) -> Paging:
        """The sampler's sizes. Unless it is set, the pool takes what weights, optimiser and a local teacher leave."""
        config = self.config
        rollout = config.rollout
        sizes = self.device_sizes
        shards = views.row_shards(self.layout.for_decoding(), self.spec.heads)
        rows_of_a_step = ladder.parts(rollout.problems_per_step, shards) * rollout.group_size
        slots = rollout.slots or min(ladder.next_power_of_two(rows_of_a_step), sizes.most_slots)
        longest = config.prompt.max_tokens + max(rollout.max_new_tokens, config.eval.max_new_tokens)
        all_slots_pages = slots * ladder.parts(longest, sizes.page_tokens)
        paging = Paging(
            shards=shards,
            slots=slots,
            pages=ladder.parts(rollout.pool_tokens, sizes.page_tokens),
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

    def _bytes_beside_the_pool(self, training: bool, teacher: "Blueprint | None") -> float:
        if training:
            taken = memory.trainer_bytes(self.rule) + memory.bytes_of(memory.decode_copies(self.rule))
        else:
            taken = memory.bytes_of(memory.abstract_weights(self.engine.model))
        if teacher:
            taken += memory.sampler_bytes(teacher.engine.model, teacher.paging())
        return taken


def rollout_settings(config: ConfigDict) -> RolloutSettings:
    chunk = config.rollout.chunk_tokens
    delays = Delays(
        verdict=ladder.parts(config.reward.wait_tokens, chunk),
        drift=ladder.parts(config.teacher.wait_tokens, chunk),
        act=ladder.parts(config.task.wait_tokens, chunk),
    )
    return settings_from(RolloutSettings, config.rollout, delays=delays, drops_leaks=config.leaks.drop)


def model_overrides(config: ConfigDict) -> tuple[int, float, str]:
    return config.model.context, config.model.rope_theta, config.model.rope_scaling


def check_lengths(config: ConfigDict, spec: ModelSpec) -> None:
    for key in ("rollout.max_new_tokens", "eval.max_new_tokens"):
        if config.prompt.max_tokens + config[key] > spec.context:
            raise HintRLError(
                f"prompt.max_tokens ({config.prompt.max_tokens}) + {key} ({config[key]}) is more than the model's "
                f"context of {spec.context} tokens. Lower one of them, or set model.context or model.rope_scaling."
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
