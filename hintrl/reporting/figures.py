"""A chart as a vector figure for a paper."""

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hintrl.reporting.charts import Chart, Series, Values, smoothed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Venues reject Type 3 fonts. A user's text is no formula.
STYLE: Any = {
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
PANELS_IN_A_ROW = 3


def figure(chart: Chart, window: int, span: int, kind: str) -> bytes:
    """The file's content. `window` and `span` are those of `Curves`."""
    import matplotlib  # in the report extra
    from matplotlib.figure import Figure

    window = window if chart.is_smoothed else 1
    x_label = chart.x_label
    if chart.is_smoothed and window * span > 1:
        x_label += f" (mean over {window * span} steps)"
    panels = list(dict.fromkeys(series.arm for series in chart.series)) if chart.kind == "stack" else [""]
    columns = min(len(panels), PANELS_IN_A_ROW)
    rows = math.ceil(len(panels) / columns)

    with matplotlib.rc_context(STYLE):
        page = Figure(figsize=(max(4.8, 2.4 * columns), 1 + 2.2 * rows), layout="constrained")
        keys: dict[str, Any] = {}
        for place, panel in enumerate(panels):
            axes = page.add_subplot(rows, columns, place + 1, title=panel, xlabel=x_label)
            if place % columns == 0:
                axes.set_ylabel(_y_label(chart))
            own = [series for series in chart.series if panel in ("", series.arm)]
            drawn = {"lines": _lines, "bars": _bars, "stack": _stack}[chart.kind](axes, own, window)
            keys.update(zip((series.name for series in own), drawn, strict=True))
            if chart.is_log_x:
                axes.set_xscale("log", base=2)
                axes.set_xticks(own[0].x, list(map(str, own[0].x)))
        is_long = max(map(len, keys)) > 22
        page.legend(keys.values(), keys, loc="outside upper center", ncols=1 if is_long else 3, frameon=False)
        page.savefig(sink := io.BytesIO(), format=kind)
    return sink.getvalue()


def _y_label(chart: Chart) -> str:
    return {"": chart.title, "%": f"{chart.title} (%)"}.get(chart.y_label, chart.y_label)


def _lines(axes: "Axes", all_series: Sequence[Series], window: int) -> list[Any]:
    lines = []
    for series in all_series:
        marker = "." if len(series.y) < 20 or None in series.y else ""  # a point between two gaps has no line
        lines += axes.plot(series.x, smoothed(series.y, window), color=series.colour, marker=marker)
        if series.low and series.high:
            band = smoothed(series.low, window), smoothed(series.high, window)
            axes.fill_between(series.x, *band, color=series.colour, alpha=0.15, linewidth=0)
    return lines


def _bars(axes: "Axes", all_series: Sequence[Series], window: int) -> list[Any]:
    names = list(dict.fromkeys(name for series in all_series for name in series.x))
    width = 0.8 / len(all_series)
    bars = []
    for number, series in enumerate(all_series):
        places = [names.index(name) - 0.4 + width * (number + 0.5) for name in series.x]
        bars.append(axes.bar(places, _floats(series.y), width, color=series.colour))
        if series.low and series.high:
            axes.vlines(places, _floats(series.low), _floats(series.high), color="black", linewidth=0.7)
    is_crowded = sum(map(len, names)) > 45
    axes.set_xticks(range(len(names)), names, rotation=30 * is_crowded, ha="right" if is_crowded else "center")
    return bars


def _stack(axes: "Axes", all_series: Sequence[Series], window: int) -> list[Any]:
    counts = np.array([smoothed(series.y, window) for series in all_series])
    shares = 100 * counts / np.where(counts.sum(0) > 0, counts.sum(0), np.nan)
    axes.set_ylim(0, 100)
    return list(axes.stackplot(all_series[0].x, shares, colors=[series.colour for series in all_series], step="mid"))


def _floats(values: Values) -> np.ndarray:
    return np.array(values, float)
