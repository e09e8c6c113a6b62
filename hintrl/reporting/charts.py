"""A chart as plain data, which the page and the vector figures both draw."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

# Okabe and Ito's, which most colour-blind readers can tell apart, and then three more.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#8c510a", "#7b3294", "#a6a600")
GREY = "#9aa3af"
Values = list[float | None]  # None is a gap


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    x: list[Any]
    y: Values  # the mean over seeds
    low: Values | None = None  # of the seeds, if there are several
    high: Values | None = None
    arm: str = ""  # that it hides with. A stack has a panel for each


@dataclass(frozen=True)
class Chart:
    title: str
    note: str  # explains its terms
    tab: str  # of the page
    x_label: str
    y_label: str
    series: list[Series]
    kind: Literal["lines", "bars", "stack"] = "lines"
    metrics: Sequence[str] = ()  # that it shows
    section: str = ""  # that it is folded away under
    is_smoothed: bool = False
    is_log_x: bool = False


def colour_of(label: str, arms: Sequence[str]) -> str:
    """An arm has one colour throughout. The untrained model is grey."""
    return COLOURS[arms.index(label) % len(COLOURS)] if label in arms else GREY


def over_seeds(label: str, colour: str, x: Sequence[Any], y: ArrayLike) -> Series:
    """An arm's series, from `y` as [seeds, points] with NaN for a gap."""
    table = np.asarray(y, float)
    mean = rounded(_ignoring_gaps(np.nanmean, table))
    if len(table) == 1:
        return Series(label, colour, list(x), mean, arm=label)
    low, high = (rounded(_ignoring_gaps(summary, table)) for summary in (np.nanmin, np.nanmax))
    return Series(label, colour, list(x), mean, low, high, label)


def rounded(values: ArrayLike) -> Values:
    return [None if np.isnan(value) else float(f"{value:.5g}") for value in np.asarray(values, float).tolist()]


def smoothed(values: Values, window: int) -> np.ndarray:
    """The centred moving mean over an odd number of points, which narrows at the ends. A gap stays a gap."""
    y = np.array(values, float)
    sums, counts = (np.concatenate([[0], np.cumsum(some)]) for some in (np.nan_to_num(y), ~np.isnan(y)))
    at = np.arange(len(y))
    reach = np.minimum(window // 2, np.minimum(at, len(y) - 1 - at))
    first, last = at - reach, at + reach + 1
    return np.where(np.isnan(y), np.nan, (sums[last] - sums[first]) / np.maximum(counts[last] - counts[first], 1))


def _ignoring_gaps(summary: Callable[..., np.ndarray], table: np.ndarray) -> np.ndarray:
    """A statistic of each column, without its gaps. One that is all gaps stays a gap."""
    empty = np.isnan(table).all(0)
    return np.where(empty, np.nan, summary(np.where(empty, 0, table), axis=0))
