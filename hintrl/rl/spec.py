"""What fixes a loss, and what follows from that for the passes of an update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hintrl.keys import LossSettings


@dataclass(frozen=True)
class LossSpec(LossSettings):
    """The config's `loss` section with its functions loaded, and what follows from those."""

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
