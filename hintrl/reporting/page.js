// Text from a model or a user only ever becomes a text node.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#8c510a", "#7b3294", "#a6a600"];
const DASHES = [["solid", "solid"], ["dash", "dashed"], ["dot", "dotted"], ["dashdot", "dash-dot"]];
const colourOf = (arm) => COLOURS[data.arms.indexOf(arm) % COLOURS.length];
const forPlotly = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");  // it reads some tags
const hidden = new Set();

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function table(rows) {
  return element("table", {}, ...rows.map((row, n) => element("tr", {}, ...row.map((x) => element(n ? "td" : "th", {}, x)))));
}

function draw(chart) {
  const traces = chart.lines.filter((line) => !hidden.has(line.arm)).flatMap((line) => {
    const color = colourOf(line.arm), dash = DASHES[chart.metrics.indexOf(line.metric) % DASHES.length][0];
    const name = forPlotly(chart.metrics.length > 1 ? `${line.arm}: ${line.metric}` : line.arm);
    const mean = {x: line.x, y: line.mean, name, mode: line.dotted ? "lines+markers" : "lines", line: {color, dash}, marker: {size: 4}};
    if (!line.low || line.dotted) return [mean];  // a band would be filled across the gaps
    const edge = {x: line.x, mode: "lines", line: {width: 0}, hoverinfo: "skip"};
    return [{...edge, y: line.low}, {...edge, y: line.high, fill: "tonexty", fillcolor: color + "22"}, mean];
  });
  const layout = {
    showlegend: false, margin: {l: 44, r: 8, t: 8, b: 40}, hoverlabel: {namelength: -1},
    xaxis: {title: {text: chart.axis}}, yaxis: {rangemode: "tozero"},
  };
  Plotly.react(chart.node, traces, layout, {responsive: true, displayModeBar: false});
}

function showCharts() {
  for (const arm of data.arms) {
    const box = element("input", {type: "checkbox", checked: true, onchange: () => {
      box.checked ? hidden.delete(arm) : hidden.add(arm);
      data.charts.forEach(draw);
    }});
    $("#arms").append(element("label", {style: `color: ${colourOf(arm)}; accent-color: currentColor`}, box, arm));
  }
  for (const chart of data.charts) {
    const key = chart.metrics.map((name, n) => chart.metrics.length > 1 ? `${DASHES[n % DASHES.length][1]}: ${name}` : name);
    chart.node = element("div", {className: "plot"});
    $("#charts").append(element("div", {}, element("h3", {}, chart.title), element("p", {className: "note"}, key.join("; ")), chart.node));
  }
  data.charts.forEach(draw);
}

function folded(heading, text, properties = {}) {
  return element("details", properties, element("summary", {}, heading), element("pre", {}, text));
}

function describe(event) {
  if (event.kind === "leak_check") return [element("h3", {}, `Leak check: ${event.leak || "clean"}`)];
  if (event.kind === "ask") {
    const heading = (event.label || "reply") + (event.failure ? ` (failed: ${event.failure})` : "");
    return [element("h3", {}, `Asked for: ${heading}`), folded("message", event.message), element("pre", {}, event.reply)];
  }
  const right = event.rollouts.filter((rollout) => rollout.outcome === "correct").length;
  const kind = event.kind === "grade" ? "Supplied" : event.hint === null ? "Without a hint" : `With a hint${event.label && ` (${event.label})`}`;
  const notes = [event.hint_skipped && "the hint was skipped", event.leak && `leak: ${event.leak}`].filter(Boolean);
  return [
    element("h3", {}, [`${kind}: ${right} of ${event.rollouts.length} correct`, ...notes].join("; ")),
    ...(event.hint ? [element("pre", {}, event.hint)] : []),
    folded("prompt", event.prompt),
    ...event.rollouts.map((rollout, n) => folded(
      [rollout.outcome, rollout.extracted, rollout.detail].filter(Boolean).join(": "), rollout.text,
      {className: rollout.outcome, open: n === 0},
    )),
  ];
}

function taught(record) {
  const hints = new Set(record.trained.map((row) => row.taught_under).filter(Boolean));
  return [...hints].flatMap((hint) => [element("h3", {}, "Taught under"), element("pre", {}, hint)]);
}

function offer(select, choices, then) {
  select.replaceChildren(...choices.map(([label]) => element("option", {}, label)));
  select.onchange = () => then(choices[select.selectedIndex]?.[1]);
  select.onchange();
}

function showRun(run) {
  const byProblem = new Map();
  for (const record of run.records) byProblem.set(record.id, [...(byProblem.get(record.id) ?? []), record]);
  const steps = new Set(run.records.map((record) => record.step)).size;
  $("#kept").textContent = run.steps ? `This page holds ${steps} of the run's ${run.steps} transcribed steps.` : "This run has no transcripts.";
  const problems = [...byProblem].map(([id, records]) => [`${id}: ${records[0].question.slice(0, 60)}`, records]);
  offer($("#problem"), problems, (records = []) => {
    const state = (record) => record.rescued ? "rescued" : record.collapsed ? "collapsed" : "not collapsed";
    offer($("#step"), records.map((record) => [`${record.step}: ${state(record)}`, record]), (record) => {
      const parts = record ? [element("pre", {}, `${record.question}\n\nAnswer: ${record.answer}`), ...record.events.flatMap(describe), ...taught(record)] : [];
      $("#transcript").replaceChildren(...parts);
    });
  });
}

$("#summary").append(table(data.summary));
$("#configs").append(data.differences.length ? table([["key", ...data.arms], ...data.differences]) : "They do not.");
if (data.benchmarks.length) {
  $("#benchmarks").hidden = false;
  $("#benchmarks div").append(table(data.benchmarks));
  $("#benchmarks p").append(`Percent correct. In brackets, the difference from ${data.baseline}, with its 95% interval over problems and, where a method has several, seeds.`);
}
showCharts();
offer($("#run"), data.transcripts.map((run) => [run.run, run]), showRun);
