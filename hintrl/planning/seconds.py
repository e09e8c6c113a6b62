"""How long each program takes. Its parts are added up, as if none overlapped another."""

import functools
import math
from dataclasses import astuple, dataclass

from hintrl.model.attention import views
from hintrl.model.decoder import Decoder
from hintrl.planning import memory, traffic
from hintrl.planning.rates import Rates

# Reads and writes of an array of the trained weights' size.
ADAM_PASSES = 10  # the gradient twice and its zeros, the weights and both moments in and out, and the decode copy
ACCUMULATION_PASSES = 3  # a layer's own gradient out and in, in 16 bits, and the sum in and out
STATE_PASSES = 3  # a decoded token reads a recurrent state twice, and writes it once
STATE_FLOPS = 16  # for each of its numbers, a token of a buffer costs about so many: it meets two states, thrice each
# The kernels of a decode step beside one for each weight, as `benchmarks/gpu_programs.py` counts them.
SAMPLING_KERNELS = 35
TENSOR_KERNELS = 4  # of a layer that is split among devices
FUSED_KERNELS = 5
LISTED_PAGES_KERNELS = 28
RECURRENCE_KERNELS = 8
ADAPTER_KERNELS = 4
ROUTING_KERNELS = 20


@dataclass(frozen=True)
class Seconds:
    matmuls: float = 0.0  # with the weights, and of attention outside decoding
    weights: float = 0.0  # reading them for each token that is decoded, and updating them
    cache: float = 0.0  # reading the KV cache, and updating recurrent states, in decoding
    communication: float = 0.0
    launches: float = 0.0  # of a GPU's kernels, in decoding
    host: float = 0.0  # while the devices wait

    def __add__(self, other: "Seconds") -> "Seconds":
        return Seconds(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __rmul__(self, times: float) -> "Seconds":
        return Seconds(*(times * part for part in astuple(self)))

    @property
    def total(self) -> float:
        return sum(astuple(self))


@dataclass(frozen=True)
class Timer:
    """The seconds of one model's programs, on its own mesh. Rows and tokens are those of one `fsdp` shard."""

    model: Decoder
    rates: Rates

    def decode_step(self, rows: float) -> Seconds:
        """One token for each row, without reading the KV cache."""
        return Seconds(
            matmuls=rows * self._token_flops / self.rates.decode_flops,
            weights=(self.bytes_multiplied - self._idle_bytes(rows)) / self.rates.weight_bytes,
            cache=STATE_PASSES * self._state_bytes(rows) / self.rates.cache_bytes,
            communication=self._on_links(traffic.of_decode_step(self.model, rows)),
            launches=self.decode_kernels * self.rates.shares.launch_seconds,
        )

    @functools.cached_property
    def decode_kernels(self) -> int:
        """About how many kernels a GPU launches for one decode step."""
        model = self.model
        spec = model.spec
        lists_pages = model.paged_kernel.pages_at_once(spec.heads, 1) > 0
        in_attention = LISTED_PAGES_KERNELS if lists_pages else FUSED_KERNELS
        in_mixers = len(spec.attentions) * in_attention + len(spec.recurrences) * RECURRENCE_KERNELS
        in_sums = spec.depth * TENSOR_KERNELS if model.layout.shape.tensor > 1 else 0
        in_adapters = ADAPTER_KERNELS * sum(len(one.layers) for one in spec.adapted().values()) if model.lora else 0
        weights = sum(len(layer.weights()) for layer in spec.layers)
        return SAMPLING_KERNELS + weights + in_mixers + in_sums + in_adapters + len(spec.mixtures) * ROUTING_KERNELS

    def cache_reads(self, tokens: float) -> Seconds:
        """The seconds to read so many cached tokens from one device's pools."""
        return Seconds(cache=tokens * memory.bytes_of(self.model.abstract_caches(1, 1)) / self.rates.cache_bytes)

    def prefill(self, tokens: float) -> Seconds:
        head_flops = 2 * self.model.spec.vocab * self.model.spec.width / self.model.layout.shape.tensor
        return Seconds(
            matmuls=tokens * (self._token_flops - head_flops) / self.rates.flops,
            weights=self.bytes_multiplied / self.rates.weight_bytes,
            communication=self._on_links(traffic.of_prefill(self.model, tokens)),
        )

    def scoring_pass(self, tokens: int) -> Seconds:
        """The seconds of a scoring pass over one buffer, without its attention."""
        return Seconds(
            matmuls=tokens * self._token_flops / self.rates.flops,
            communication=self._on_links(traffic.of_scoring(self.model, tokens)),
        )

    def update_pass(self, tokens: int) -> Seconds:
        """Forward and backward over one buffer, without its attention."""
        model = self.model
        matmuls = 2 if model.lora else 3  # forward, and the gradients of the inputs and of the weights
        if model.remat and model.remat_policy != "products":
            matmuls += 1
        return Seconds(
            matmuls=matmuls * tokens * self._token_flops / self.rates.flops,
            weights=ACCUMULATION_PASSES * self._trained_bytes / self.rates.optimizer_bytes,
            communication=self._on_links(traffic.of_update_pass(model, tokens)),
        )

    def attention(self, pairs: float, trained: bool) -> Seconds:
        """The seconds of attention for so many query-key pairs, in a scoring pass or in a `trained` one."""
        model = self.model
        forward = 4 * pairs * len(model.spec.attentions) * math.prod(model.spec.heads) / model.layout.shape.tensor
        times = 1.0
        if trained:
            times += 2.5  # the backward pass computes the scores again
        if trained and model.remat and model.remat_policy == "nothing":
            times += 1
        return Seconds(matmuls=times * forward / self.rates.flops)

    def optimizer_step(self) -> Seconds:
        return Seconds(weights=ADAM_PASSES * self._trained_bytes / self.rates.optimizer_bytes)

    def move(self) -> Seconds:
        """The seconds to move the weights from the update's mesh to decoding's."""
        return Seconds(communication=self._on_links(traffic.of_move(self.model)))

    def _idle_bytes(self, rows: float) -> float:
        """The bytes of the experts that none of so many rows chooses, if all are equally likely."""
        shape = self.model.spec.route_shape
        return self._expert_bytes * (1 - shape.chosen / shape.experts) ** rows if shape else 0.0

    @functools.cached_property
    def _expert_bytes(self) -> float:
        weights = memory.abstract_weights(self.model)
        return memory.bytes_of([array for name, array in weights.items() if self.model.weight(name).is_by_expert])

    def _state_bytes(self, rows: float) -> float:
        """The bytes of so many rows' recurrent states, on one device."""
        layout = self.model.layout
        shards_of_rows = views.row_shards(layout, self.model.spec.heads) // layout.batch_shards
        return rows / shards_of_rows * memory.state_bytes(self.model, 1)

    def _on_links(self, collectives: list[traffic.Collective]) -> float:
        return traffic.seconds(collectives, self.rates.hardware) if self.rates.hardware else 0.0

    @functools.cached_property
    def _token_flops(self) -> float:
        """The FLOPs of a token's forward pass, on one device."""
        spec = self.model.spec
        in_states = sum(math.prod(mixer.heads.state_shape) for mixer in spec.recurrences)
        return (2 * spec.weights_per_token + STATE_FLOPS * in_states) / self.model.layout.shape.tensor

    @functools.cached_property
    def bytes_multiplied(self) -> float:
        """The weights that a decode step reads. An embedding that is not also the head is only looked up."""
        weights = memory.abstract_weights(self.model)
        if not self.model.spec.tied_head:
            del weights["embed"]
        return memory.bytes_of(weights)

    @functools.cached_property
    def _trained_bytes(self) -> float:
        """The bytes of the trained weights in float32, on one device."""
        weights = self.model.trained_weights()
        shardings = self.model.shardings(weights)
        return sum(4 * math.prod(shardings[name].shard_shape(weight.shape)) for name, weight in weights.items())
