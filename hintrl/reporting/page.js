// Puts the page together, and shows the tab that the place names.

const data = JSON.parse($("#data").textContent);
const TABS = ["Result", "Benchmarks", "Hints", "Training", "Transcripts", "Settings"];

function tableSection({title, note: text, rows}) {
  const node = table(rows);
  for (const row of node.rows) row.classList.toggle("published", row.cells[0].textContent.startsWith("published: "));
  return element("section", {className: "table"}, element("h2", {}, title), note(text), element("div", {className: "scrolls"}, node));
}

function diagnoses() {
  const found = data.diagnoses.filter(([, findings]) => findings.length);
  const itemOf = ([run, findings]) => element("li", {}, run, element("ul", {}, ...findings.map((finding) => element("li", {}, finding))));
  const heading = element("summary", {}, `Why ${found.length === 1 ? "one run has" : `${found.length} runs have`} not improved`);
  return found.length ? [element("details", {id: "diagnoses"}, heading, element("ul", {}, ...found.map(itemOf)))] : [];
}

function contentOf(tab) {
  const tables = data.tables.filter((one) => one.tab === tab).map(tableSection);
  const charts = chartsOf(tab);
  return tab === "Result" ? [...tables, ...charts, ...diagnoses()] : [...charts, ...tables];
}

function build() {
  $("#title").append(data.title || "hintrl report");
  $("#result").append(data.result[0]);
  $("#more").append(...data.result.slice(1));
  for (const [name, value] of Object.entries(data.setting)) {
    $("#setting").append(element("div", {}, element("dt", {}, name), element("dd", {}, value)));
  }
  for (const tab of TABS) {
    const content = contentOf(tab);
    if (content.length) $("main").append(element("section", {id: tab, className: "tab"}, ...content));
    if (!$(`#${tab}`)) continue;
    const onclick = (event) => {
      event.preventDefault();
      go({tab}, true);
    };
    $("nav").append(element("a", {href: `#tab=${tab}`, onclick}, tab));
  }
  buildLegend();
  buildTranscripts();
}

function showPlace() {
  const links = [...$("nav").children];
  const tab = (links.find((link) => link.textContent === place.get("tab")) ?? links[0]).textContent;
  for (const link of links) link.ariaCurrent = link.textContent === tab ? "page" : null;
  for (const section of document.querySelectorAll(".tab")) section.hidden = section.id !== tab;
  showCharts(tab);
  if (tab === "Transcripts") showTranscripts();
}

build();
showPlace();
addEventListener("hashchange", () => {
  place = new URLSearchParams(location.hash.slice(1));
  showPlace();
});
if (data.refresh_seconds) {
  $("#watching").hidden = false;
  setInterval(() => $("#watching input").checked && location.reload(), 1000 * data.refresh_seconds);
}
