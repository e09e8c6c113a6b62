"""What fixes a loss, and what follows from that for the passes of an update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LossSettings:
    """The config's `loss` section describes the fields up to `function`. The rest follow from the user's functions."""

    objective: str = "ppo"
    clip: bool = True
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float = 0.0
    ratio: str = "token"
    aggregation: str = "sequence"
    divide_by_std: bool = True
    shaping_gamma: float = 0.1
    kl_weight: float = 0.0
    entropy_weight: float = 0.0
    mask_cut_off: bool = False
    rescore: bool = False
    hinted_old_log_probs: str = "rescored"
    gap_weight_cap: float = 0.0
    affinity_lambda: float = 0.0
    affinity_epsilon: float = 0.2
    supervised_weight: float = 1.0
    teacher: str = "none"
    teacher_rate: float = 0.05
    teacher_every_steps: int = 20
    divergence: str = "forward"
    divergence_weight: float = 1.0
    divergence_mix: float = 0.5
    divergence_top_k: int = 0
    divergence_entry_cap: float = 0.0
    advantage: Callable[..., Any] | None = None
    function: Callable[..., Any] | None = None  # with loss.token_loss and loss.gate in it
    options: tuple[tuple[str, Any], ...] = ()
    reads: frozenset[str] = frozenset()  # those fields of `LossInputs` that cost something
    data_names: tuple[str, ...] = ()  # of `group.data`, that the loss takes for granted
    optional_data_names: tuple[str, ...] = ()  # that it asks for with `in` or `get`
    zero_without_advantage: bool = False
    rowwise: bool = False
    one_advantage_a_row: bool = False

    @property
    def distils(self) -> bool:
        return self.teacher != "none" and self.divergence != "none"

    @property
    def needs_advantage(self) -> bool:
        """Whether a group with no advantage, and no taught or supervised row, has no gradient, and can be skipped."""
        own = self.function and not self.zero_without_advantage
        return not (self.kl_weight or self.entropy_weight or own)

    @property
    def needs_entropy(self) -> bool:
        return self.entropy_weight != 0 or "entropy_GT" in self.reads

    @property
    def needs_reference(self) -> bool:
        return self.kl_weight != 0 or "reference_log_probs_GT" in self.reads

    @property
    def needs_initial(self) -> bool:
        return self.needs_reference or self.teacher == "initial"

    @property
    def guide_moves(self) -> bool:
        return self.teacher in ("average", "copy")

    @property
    def couples_rows(self) -> bool:
        """Whether one rollout's loss may depend on the log-probs of the others, beyond the gate."""
        return bool(self.function) and not self.rowwise
