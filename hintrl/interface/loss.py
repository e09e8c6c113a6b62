"""What a user's loss declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

L = TypeVar("L", bound=Callable[..., Any])


@dataclass(frozen=True)
class LossDeclaration:
    zero_without_advantage: bool = False
    rowwise: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)


def loss(*, zero_without_advantage: bool = False, rowwise: bool = False, **options: Any) -> Callable[[L], L]:
    """Declares a loss's options, with their defaults.

    Each becomes `--config.loss.options.NAME`, and reaches the loss as `group.options.NAME`. With
    `zero_without_advantage`, groups whose advantages are all 0 are skipped, as under the built-in loss.
    `rowwise` promises that no rollout's loss reads another's log-probs, which saves some scoring.
    """

    def declare(function: L) -> L:
        function.loss_declaration = LossDeclaration(zero_without_advantage, rowwise, options)  # type: ignore[attr-defined]
        return function

    return declare


def loss_declaration_of(function: Callable[..., Any] | None) -> LossDeclaration:
    return getattr(function, "loss_declaration", LossDeclaration())
