// The curves. Those of a folded section are drawn when it is first opened.
"use strict";
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#8c510a", "#7b3294", "#a6a600"];
const DASHES = [["solid", "solid"], ["dash", "dashed"], ["dot", "dotted"], ["dashdot", "dash-dot"], ["longdash", "long dashes"], ["longdashdot", "long dash-dot"]];
const drawnCharts = new Set();

function colourOf(arm) {
  return COLOURS[data.arms.indexOf(arm) % COLOURS.length];
}

function forPlotly(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");  // it reads some tags
}

function tracesOf(line, chart) {
  const color = colourOf(line.arm);
  const dash = DASHES[chart.metrics.indexOf(line.metric) % DASHES.length][0];
  const name = forPlotly(chart.metrics.length > 1 ? `${line.arm}: ${line.metric}` : line.arm);
  const mode = line.dotted ? "lines+markers" : "lines";
  const mean = {x: line.x, y: line.mean, name, mode, line: {color, dash}, marker: {size: 4}};
  if (!line.low || line.dotted) return [mean];  // a band would be filled across the gaps
  const edge = {x: line.x, mode: "lines", line: {width: 0}, hoverinfo: "skip"};
  return [{...edge, y: line.low}, {...edge, y: line.high, fill: "tonexty", fillcolor: color + "22"}, mean];
}

function draw(chart) {
  const traces = chart.lines.filter((line) => !hiddenArms.has(line.arm)).flatMap((line) => tracesOf(line, chart));
  const layout = {
    showlegend: false,
    margin: {l: 44, r: 8, t: 8, b: 40},
    hoverlabel: {namelength: -1},
    xaxis: {title: {text: chart.axis}},
    yaxis: {rangemode: "tozero"},
  };
  Plotly.react(chart.node, traces, layout, {responsive: true, displayModeBar: false});
  drawnCharts.add(chart);
}

function frameOf(chart) {
  const key = chart.metrics.map((name, n) => chart.metrics.length > 1 ? `${DASHES[n % DASHES.length][1]}: ${name}` : name);
  chart.node = element("div", {className: "plot"});
  return element("div", {}, element("h3", {}, chart.title), element("p", {className: "note"}, key.join("; ")), chart.node);
}

function showCharts() {
  for (const arm of data.arms) {
    const box = element("input", {type: "checkbox", checked: !hiddenArms.has(arm)});
    box.onchange = () => {
      if (box.checked) hiddenArms.delete(arm);
      else hiddenArms.add(arm);
      drawnCharts.forEach(draw);
    };
    $("#arms").append(element("label", {style: `color: ${colourOf(arm)}; accent-color: currentColor`}, box, arm));
  }
  for (const section of new Set(data.charts.map((chart) => chart.section))) {
    const charts = data.charts.filter((chart) => chart.section === section);
    if (section) {
      const grid = element("div", {className: "charts"}, ...charts.map(frameOf));
      const ontoggle = (event) => event.target.open && charts.forEach(draw);
      $("#sections").append(element("details", {ontoggle}, element("summary", {}, section), grid));
    } else {
      $("#charts").append(...charts.map(frameOf));
      charts.forEach(draw);
    }
  }
}
