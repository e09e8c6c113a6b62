// Puts the page together. Text from a model or a user only ever becomes a text node.

function $(selector) {
  return document.querySelector(selector);
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function table(rows) {
  const rowOf = (cells, number) => element("tr", {}, ...cells.map((cell) => element(number ? "td" : "th", {}, cell)));
  return element("table", {}, ...rows.map(rowOf));
}

function showTables() {
  $("#summary").append(table(data.summary));
  for (const {run, findings} of data.diagnoses.filter((diagnosis) => diagnosis.findings.length)) {
    const list = element("ul", {}, ...findings.map((finding) => element("li", {}, finding)));
    $("#diagnoses").append(element("details", {}, element("summary", {}, `${run}: the held-out score has not improved`), list));
  }
  $("#configs").append(data.differences.length ? table([["key", ...data.arms], ...data.differences]) : "They do not.");
  $("#rewards").hidden = !data.rewards.length;
  $("#rewards div").append(table(data.rewards));
  if (data.benchmarks.length) {
    $("#benchmarks").hidden = false;
    $("#benchmarks div").append(table(data.benchmarks));
    $("#benchmarks p").append(`Percent correct. In brackets, the difference from ${data.baseline}, with its 95% interval over problems and, where a method has several, seeds. Evaluations with other problems or settings have a column of their own, marked with #.`);
  }
}

// What the reader has chosen, which outlasts a reload.
const CONTROLS = ["#run", "#problem", "#step", "#track", "#outcome", "#search"];

function view() {
  return {
    values: CONTROLS.map((control) => $(control).value),
    hiddenArms: [...hiddenArms],
    openSections: [...document.querySelectorAll("#sections > details[open] > summary")].map((title) => title.textContent),
    scrollY,
  };
}

function restore({values, openSections, scrollY}) {
  CONTROLS.forEach((selector, number) => {
    const control = $(selector);
    const isOffered = !control.options || [...control.options].some((option) => option.value === values[number]);
    if (isOffered) control.value = values[number];
    control.dispatchEvent(new Event(control.options ? "change" : "input"));
  });
  for (const section of $("#sections").children) section.open = openSections.includes(section.firstChild.textContent);
  scrollTo(0, scrollY);
}

function keepCurrent() {
  $("#watching").hidden = false;
  setInterval(() => {
    if (!$("#watching input").checked) return;
    history.replaceState(view(), "");
    location.reload();
  }, 1000 * data.refresh_seconds);
}

const data = JSON.parse($("#data").textContent);
const hiddenArms = new Set(history.state?.hiddenArms);
showTables();
showCharts();
showTranscripts();
if (history.state) restore(history.state);
if (data.refresh_seconds) keepCurrent();
