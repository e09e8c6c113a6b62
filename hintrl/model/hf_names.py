"""How transformers stores each of our weights. It keeps fused matrices apart, and flattens their heads."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hintrl.model.parts.attention import Attention
from hintrl.model.parts.delta_net import DeltaNet
from hintrl.model.parts.experts import Experts
from hintrl.model.parts.layer import Layer

OUTSIDE_LAYERS = {"embed": "model.embed_tokens.weight", "final_norm": "model.norm.weight", "head": "lm_head.weight"}
# A checkpoint may hold all of a layer's experts in these two tensors, in place of three for each.
FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

Index = tuple[slice, ...]  # of a shard, with a start and a stop for every axis
Tensors = Mapping[str, Any]  # one layer's, by the end of their names. Only what is sliced is read


@dataclass(frozen=True)
class AsItIs:
    name: str

    def read(self, tensors: Tensors, index: Index) -> np.ndarray:
        return tensors[self.name][index]

    def split(self, weight: np.ndarray) -> dict[str, np.ndarray]:
        return {self.name: weight}


@dataclass(frozen=True)
class Stacked:
    """Our first axis counts their tensors."""

    names: tuple[str, ...]

    def read(self, tensors: Tensors, index: Index) -> np.ndarray:
        return np.stack([tensors[name][index[1:]] for name in self.names])

    def split(self, weight: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.names, weight, strict=True))


@dataclass(frozen=True)
class HeadsAsColumns:
    """Ours is [D, K, ...], and theirs [D, all the rest]."""

    name: str

    def read(self, tensors: Tensors, index: Index) -> np.ndarray:
        rows, heads, *rest = index
        each = math.prod(part.stop for part in rest)
        return tensors[self.name][rows, heads.start * each : heads.stop * each].reshape(shape_of(index))

    def split(self, weight: np.ndarray) -> dict[str, np.ndarray]:
        return {self.name: weight.reshape(len(weight), -1)}


class Piece(NamedTuple):
    name: str
    rows: int  # for each head. Pieces with one name follow each other in that tensor


@dataclass(frozen=True)
class HeadsAsRows:
    """Ours has, for each of its K heads, the rows of one piece after another. Theirs has one piece for all heads."""

    heads: int
    pieces: tuple[Piece, ...]
    their_rank: int = 2  # 1 is a vector. 3 is a filter, whose middle axis has one entry

    def read(self, tensors: Tensors, index: Index) -> np.ndarray:
        heads = index[0]
        columns = (slice(None), index[-1])[3 - self.their_rank :]
        starts = dict.fromkeys((piece.name for piece in self.pieces), 0)
        by_head = []
        for name, rows in self.pieces:
            wanted = slice(starts[name] + heads.start * rows, starts[name] + heads.stop * rows)
            by_head.append(tensors[name][(wanted, *columns)].reshape(heads.stop - heads.start, -1))
            starts[name] += self.heads * rows
        return np.concatenate(by_head, axis=1).reshape(shape_of(index))

    def split(self, weight: np.ndarray) -> dict[str, np.ndarray]:
        columns = (1, weight.shape[-1])[3 - self.their_rank :]
        ends = list(itertools.accumulate(piece.rows for piece in self.pieces))
        parts = np.split(weight.reshape(self.heads, ends[-1], *columns), ends[:-1], axis=1)
        by_name: dict[str, list[np.ndarray]] = {}
        for piece, part in zip(self.pieces, parts, strict=True):
            by_name.setdefault(piece.name, []).append(part.reshape(-1, *columns))
        return {name: np.concatenate(own) if len(own) > 1 else own[0] for name, own in by_name.items()}


@dataclass(frozen=True)
class ByExpert:
    """Our first axis counts the experts. Each has the rows of its tensors with these names, one after another."""

    names: tuple[str, ...]

    def read(self, tensors: Tensors, index: Index) -> np.ndarray:
        experts, rows, columns = index

        def of_expert(number: int) -> np.ndarray:
            if len(self.names) == 1:
                return tensors[expert_tensor(number, self.names[0])][rows, columns]
            return np.concatenate([tensors[expert_tensor(number, name)][:, columns] for name in self.names])[rows]

        return np.stack([of_expert(number) for number in range(experts.start, experts.stop)])

    def split(self, weight: np.ndarray) -> dict[str, np.ndarray]:
        return {
            expert_tensor(number, name): part
            for number, matrix in enumerate(weight)
            for name, part in zip(self.names, np.split(matrix, len(self.names)), strict=True)
        }


Stored = AsItIs | Stacked | HeadsAsColumns | HeadsAsRows | ByExpert


def expert_tensor(number: int, name: str) -> str:
    return f"mlp.experts.{number}.{name}.weight"


def shape_of(index: Index) -> list[int]:
    return [part.stop - part.start for part in index]


def stored_as(layer: Layer) -> dict[str, Stored]:
    """The form in a checkpoint of each weight that such a layer may have."""
    mixer = _of_attention(layer.mixer) if isinstance(layer.mixer, Attention) else _of_delta_net(layer.mixer)
    # Gemma has four norms in a layer, and its `post_attention_layernorm` is not Llama's.
    before_mlp = "pre_feedforward_layernorm" if layer.output_norms else "post_attention_layernorm"
    mlp = "mlp.shared_expert" if isinstance(layer.mlp, Experts) else "mlp"
    return {
        "attention_norm": AsItIs("input_layernorm.weight"),
        **mixer,
        "attention_out_norm": AsItIs("post_attention_layernorm.weight"),
        "mlp_norm": AsItIs(f"{before_mlp}.weight"),
        "gate_up": Stacked((f"{mlp}.gate_proj.weight", f"{mlp}.up_proj.weight")),
        "down": AsItIs(f"{mlp}.down_proj.weight"),
        "router": AsItIs("mlp.gate.weight"),
        "experts_gate_up": ByExpert(FUSED_EXPERTS["gate_up_proj"]),
        "experts_down": ByExpert(FUSED_EXPERTS["down_proj"]),
        "shared_gate": AsItIs("mlp.shared_expert_gate.weight"),
        "mlp_out_norm": AsItIs("post_feedforward_layernorm.weight"),
    }


def _of_attention(mixer: Attention) -> dict[str, Stored]:
    K, _, H = mixer.heads
    rows = {"q": mixer.query_vectors * H, "k": H, "v": H}

    def pieces(kind: str) -> tuple[Piece, ...]:
        return tuple(Piece(f"self_attn.{part}_proj.{kind}", count) for part, count in rows.items())

    return {
        "qkv": HeadsAsRows(K, pieces("weight")),
        "qkv_bias": HeadsAsRows(K, pieces("bias"), their_rank=1),
        "q_norm": AsItIs("self_attn.q_norm.weight"),
        "k_norm": AsItIs("self_attn.k_norm.weight"),
        "out": HeadsAsColumns("self_attn.o_proj.weight"),
        "out_bias": AsItIs("self_attn.o_proj.bias"),
    }


def _of_delta_net(mixer: DeltaNet) -> dict[str, Stored]:
    K, Q, H, E, _ = mixer.heads

    def pieces(name: str, *rows: int) -> tuple[Piece, ...]:
        return tuple(Piece(f"linear_attn.{name}", count) for count in rows)

    return {
        "delta_qkv": HeadsAsRows(K, pieces("in_proj_qkv.weight", H, H, Q * E)),
        "delta_filter": HeadsAsRows(K, pieces("conv1d.weight", H, H, Q * E), their_rank=3),
        "delta_gates": HeadsAsRows(K, pieces("in_proj_b.weight", Q) + pieces("in_proj_a.weight", Q)),
        "delta_log_rate": HeadsAsRows(K, pieces("A_log", Q), their_rank=1),
        "delta_step_offset": HeadsAsRows(K, pieces("dt_bias", Q), their_rank=1),
        "delta_out_gate": HeadsAsRows(K, pieces("in_proj_z.weight", Q * E)),
        "delta_norm": AsItIs("linear_attn.norm.weight"),
        "delta_out": HeadsAsColumns("linear_attn.out_proj.weight"),
    }
