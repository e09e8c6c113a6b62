// The charts. One is drawn when it first comes into view, and again if the legend or the smoothing has changed.

// The centred moving mean of charts.py.
function smoothed(values, window) {
  return values.map((value, at) => {
    const reach = Math.min((window - 1) / 2, at, values.length - 1 - at);
    const near = values.slice(at - reach, at + reach + 1).filter((other) => other !== null);
    return value === null ? null : near.reduce((sum, other) => sum + other) / near.length;
  });
}

function forPlotly(text) {
  return String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;");  // it reads some tags
}

function lineTraces(series, window) {
  const {x, colour: color} = series;
  const hasGaps = series.y.includes(null);
  const mode = hasGaps || x.length < 20 ? "lines+markers" : "lines";  // a point between two gaps has no line
  const mean = {x, y: smoothed(series.y, window), name: forPlotly(series.name), mode, line: {color}, marker: {size: 4}};
  if (!series.low || hasGaps) return [mean];  // a band would be filled across the gaps
  const edge = {x, mode: "lines", line: {width: 0}, hoverinfo: "skip"};
  const band = {...edge, y: smoothed(series.high, window), fill: "tonexty", fillcolor: `${color}22`};
  return [{...edge, y: smoothed(series.low, window)}, band, mean];
}

function barTrace({name, colour, x, y, low, high}) {
  const range = low && {array: high.map((end, at) => end - y[at]), arrayminus: low.map((end, at) => y[at] - end), thickness: 1, width: 0};
  return {type: "bar", x: x.map(forPlotly), y, name: forPlotly(name), marker: {color: colour}, error_y: range ?? {}};
}

// Each part is filled down to the one before it. A step in which nothing was counted stays empty.
function stackTraces(parts, window) {
  const counts = parts.map((part) => smoothed(part.y, window));
  const totals = counts[0].map((_, at) => counts.reduce((sum, part) => sum + part[at], 0));
  return parts.map(({name, colour, x}, number) => {
    const shares = counts[number].map((count, at) => totals[at] ? 100 * count / totals[at] : 0);
    const shape = {mode: "lines", stackgroup: "all", fillcolor: colour, line: {width: 0, color: colour, shape: "hvh"}};
    return {x, y: shares, name: forPlotly(name), ...(x.length > 1 ? shape : {type: "bar", marker: {color: colour}})};
  });
}

function plot(node, chart, traces) {
  const xaxis = {title: {text: chart.x_label, standoff: 4}, automargin: true, exponentformat: "e"};
  if (chart.is_log_x) Object.assign(xaxis, {type: "log", tickvals: chart.series[0].x});
  if (chart.kind === "bars") xaxis.type = "category";
  const yaxis = {title: {text: forPlotly(chart.y_label), standoff: 4}, rangemode: "tozero", automargin: true, exponentformat: "e", hoverformat: ".4~g"};
  if (chart.kind === "stack") yaxis.range = [0, 100];
  const layout = {
    showlegend: false,
    font: {family: "system-ui, sans-serif", size: 11},
    margin: {l: 40, r: 8, t: 8, b: 32},
    hovermode: chart.kind === "stack" ? "x unified" : "closest",
    hoverlabel: {namelength: -1},
    barmode: chart.kind === "stack" ? "stack" : "group",
    xaxis,
    yaxis,
  };
  Plotly.react(node, traces, layout, {responsive: true, displayModeBar: false});
}

function draw(chart, hidden, window) {
  const shown = chart.series.filter((series) => !hidden.includes(series.arm));
  if (chart.kind === "lines") plot(chart.plots.get(""), chart, shown.flatMap((series) => lineTraces(series, window)));
  if (chart.kind === "bars") plot(chart.plots.get(""), chart, shown.map(barTrace));
  if (chart.kind !== "stack") return;
  for (const [arm, node] of chart.plots) node.parentNode.hidden = hidden.includes(arm);
  for (const arm of new Set(shown.map((series) => series.arm))) {
    plot(chart.plots.get(arm), chart, stackTraces(shown.filter((series) => series.arm === arm), window));
  }
}

// The colours that the page's own legend does not explain.
function keyOf(chart) {
  const own = chart.series.filter((series) => !data.arms.some(([arm, colour]) => arm === series.name && colour === series.colour));
  const colours = new Map(own.map((series) => [series.name, series.colour]));
  const entryOf = ([name, colour]) => element("span", {}, element("i", {style: `background: ${colour}`}), name);
  return element("div", {className: "key"}, ...[...colours].map(entryOf));
}

function frameOf(chart) {
  const isStack = chart.kind === "stack";
  const panels = isStack ? new Set(chart.series.map((series) => series.arm)) : [""];
  chart.plots = new Map([...panels].map((arm) => [arm, element("div", {className: "plot"})]));
  const titled = ([arm, node]) => element("div", {}, element("h4", {}, arm), node);
  const body = isStack ? element("div", {className: "panels"}, ...[...chart.plots].map(titled)) : chart.plots.get("");
  const metric = chart.metrics.filter((name) => name !== chart.title).map((name) => element("code", {}, name));
  const className = isStack || chart.tab === "Result" ? "chart wide" : "chart";
  return element("div", {className}, element("h3", {}, chart.title), note(chart.note, " ", ...metric), keyOf(chart), body);
}

function gridOf(charts) {
  const stacksFirst = charts.toSorted((a, b) => (b.kind === "stack") - (a.kind === "stack"));
  return element("div", {className: "charts"}, ...(charts[0].tab === "Hints" ? stacksFirst : charts).map(frameOf));
}

function chartsOf(tab) {
  const sections = Map.groupBy(data.charts.filter((chart) => chart.tab === tab), (chart) => chart.section);
  const parts = sections.has("") ? [gridOf(sections.get(""))] : [];
  if (data.charts.some((chart) => chart.tab === tab && chart.series.some((series) => series.low))) {
    parts.push(note("A line or a bar is the mean over seeds, as far as every seed has come, and its band or whisker is their range. Drag to zoom, and double-click to go back."));
  }
  sections.delete("");
  if (sections.size) parts.push(element("h2", {}, "Every other metric"));
  for (const [section, charts] of sections) {
    const ontoggle = ({target}) => target.open !== place.getAll("open").includes(section) && toggle("open", section, target.open);
    parts.push(element("details", {className: "section", ontoggle}, element("summary", {}, section), gridOf(charts)));
  }
  return parts;
}

function buildLegend() {
  for (const [arm, colour] of data.arms) {
    const box = element("input", {type: "checkbox", onchange: () => toggle("hide", arm, !box.checked)});
    $("#arms").append(element("label", {style: `color: ${colour}; accent-color: ${colour}`}, box, arm));
  }
  const {window, span} = data.smoothing;
  const spans = span > 1 ? ` (each point is the mean of ${span} steps)` : "";
  $("#smoothing span").append(`Smooth with a moving mean of ${window * span} steps${spans}`);
  $("#smoothing input").onchange = ({target}) => go({smoothing: target.checked ? "" : "off"});
}

function showCharts(tab) {
  const hidden = place.getAll("hide");
  const open = place.getAll("open");
  const isSmoothing = place.get("smoothing") !== "off";
  const charts = data.charts.filter((chart) => chart.tab === tab);
  $("#legend").hidden = !charts.length;
  $("#smoothing").hidden = !charts.some((chart) => chart.is_smoothed) || data.smoothing.window * data.smoothing.span === 1;
  $("#smoothing input").checked = isSmoothing;
  for (const label of $("#arms").children) label.firstChild.checked = !hidden.includes(label.textContent);
  for (const section of document.querySelectorAll(".section")) section.open = open.includes(section.firstChild.textContent);

  const look = JSON.stringify([hidden, isSmoothing, innerWidth]);
  for (const chart of charts.filter((one) => one.look !== look && (!one.section || open.includes(one.section)))) {
    draw(chart, hidden, chart.is_smoothed && isSmoothing ? data.smoothing.window : 1);
    chart.look = look;
  }
}
