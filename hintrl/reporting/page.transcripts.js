// One run's transcripts: a search, one problem's course over the run, and what happened to it in one step.
const MOST_MATCHES = 50;
const FATES = {
  all_wrong: "collapsed, and stayed all wrong",
  mixed: "collapsed, then mixed",
  all_right: "collapsed, then all right",
  taught: "collapsed, and was taught",
};
const FILTERS = {
  "solved without a hint": (record) => record.events.some((event) => event.kind === "sample" && event.hint === null && event.rollouts.some(isCorrect)),
  collapsed: (record) => record.collapsed,
  rescued: (record) => record.rescued,
  taught: (record) => record.fate === "taught",
  leaked: (record) => record.leaked,
};

function isCorrect(rollout) {
  return rollout.outcome === "correct";
}

function inWords(outcome) {
  return outcome.replaceAll("_", " ");
}

function stateOf(record) {
  if (record.fate) return FATES[record.fate];
  if (record.rescued) return "rescued";
  return record.collapsed ? "collapsed" : "not collapsed";
}

function titleOf(event) {
  if (event.kind === "write") return `Written by the policy${event.label && ` (${event.label})`}`;
  if (event.kind === "grade") return "Supplied";
  return event.hint === null ? "Without a hint" : `With a hint${event.label && ` (${event.label})`}`;
}

function correctOf(rollouts) {
  return `${rollouts.filter(isCorrect).length} of ${rollouts.length}`;
}

function folded(heading, text) {
  return element("details", {}, element("summary", {}, heading), element("pre", {}, text));
}

// A long rollout has thousands of tokens, so its body is made when it is opened.
function rolloutDetails(rollout, event, open) {
  const verdict = [inWords(rollout.outcome), rollout.extracted, rollout.detail].filter(Boolean).join(": ");
  const heading = element("summary", {}, event.kind === "write" ? `reward ${rollout.reward.toFixed(3)}` : verdict);
  const details = element("details", {className: `rollout ${rollout.outcome}`, open}, heading);
  details.fill = () => details.replaceChildren(heading, ...(details.open ? rolloutBody(rollout, $("#track").value) : []));
  details.ontoggle = () => details.children.length === 1 && details.fill();
  details.fill();
  return details;
}

function describe(event, found) {
  if (event.kind === "leak_check") return [element("h3", {}, `Leak check: ${event.leak || "clean"}`)];
  if (event.kind === "ask") {
    const heading = (event.label || "reply") + (event.failure ? ` (failed: ${event.failure})` : "");
    return [element("h3", {className: event === found ? "found" : ""}, `Asked for: ${heading}`), folded("message", event.message), element("pre", {}, event.reply)];
  }
  const rollouts = event.rollouts.map((rollout, n) => rolloutDetails(rollout, event, found ? rollout === found : n === 0));
  if (event.kind === "write") return [element("h3", {}, titleOf(event)), folded("message", event.message), ...rollouts];

  const notes = [event.hint_skipped && "the hint was skipped", event.leak && `leak: ${event.leak}`].filter(Boolean);
  const parts = [element("h3", {}, [`${titleOf(event)}: ${correctOf(event.rollouts)} correct`, ...notes].join("; "))];
  if (event.problem) parts.push(element("pre", {}, `Problem ${event.problem.id}: ${event.problem.question}\n\nAnswer: ${event.problem.answer}`));
  if (event.hint) parts.push(element("pre", {}, event.hint));
  if (event.scored_hint && !event.hint) parts.push(folded("the hint that the checkpoint scored them under", event.scored_hint));
  return [...parts, folded("prompt", event.prompt), ...rollouts];
}

// `found` is a reply, or a rollout to open in place of each group's first.
function showRecord(record, found) {
  if (!record) return $("#transcript").replaceChildren();
  const hints = new Set(record.trained.map((row) => row.taught_under).filter(Boolean));
  $("#transcript").replaceChildren(
    element("pre", {}, `${record.question}\n\nAnswer: ${record.answer}`),
    ...record.events.flatMap((event) => describe(event, found)),
    ...[...hints].flatMap((hint) => [element("h3", {}, "Taught under"), element("pre", {}, hint)]),
  );
}

function courseOf(records, chosen) {
  const rowOf = (record) => {
    const samples = record.events.filter((event) => event.kind === "sample" && !event.hint_skipped);
    const counts = [true, false].map((isBare) => samples.filter((event) => (event.hint === null) === isBare).map((event) => correctOf(event.rollouts)).join(", "));
    return [element("button", {onclick: () => go({step: record.step, found: ""})}, record.step), ...counts, stateOf(record)];
  };
  const node = table([["step", "correct without a hint", "with a hint", "outcome"], ...records.map(rowOf)]);
  node.rows[records.indexOf(chosen) + 1].className = "chosen";
  return node;
}

// What a search can find in a record: each rollout, and each reply of a teacher.
function itemsOf(record) {
  return record.events.flatMap((event) => (event.kind === "ask" ? [event] : event.rollouts ?? []).map((item) => ({record, event, item})));
}

function searchedTexts({record, event, item}) {
  if (item === event) return [event.reply, event.label];
  const hints = [event.hint, ...record.trained.map((row) => row.taught_under)];
  return [item.text, ...hints, record.question, record.answer, item.extracted, item.outcome, inWords(item.outcome)];
}

function showMatches(records) {
  const wanted = $("#search").value.trim().toLowerCase();
  const outcome = $("#outcome").value;
  if (!wanted && !outcome) return $("#matches").replaceChildren();
  const holds = (text) => text?.toLowerCase().includes(wanted);
  const rank = ({record}) => [record.id, record.answer].some((name) => name?.toLowerCase() === wanted) ? 0 : 1;
  const matches = records.flatMap((record) => itemsOf(record).map((match, number) => ({...match, number})))
    .filter((match) => (!outcome || match.item.outcome === outcome) && (holds(match.record.id) || searchedTexts(match).some(holds)))
    .sort((a, b) => rank(a) - rank(b));

  const lineOf = (match) => {
    const {record, event, item, number} = match;
    const text = searchedTexts(match).slice(0, -3).find(holds) ?? item.text ?? event.reply;
    const start = Math.max(text.toLowerCase().indexOf(wanted) - 30, 0);
    const onclick = () => {
      go({problem: record.id, step: record.step, found: number});
      $("#transcript :is(.found, .rollout[open])").scrollIntoView({block: "center"});
    };
    const what = item === event ? `Asked for: ${event.label || "reply"}` : `${titleOf(event)}, ${inWords(item.outcome)}`;
    return element("li", {}, element("button", {onclick}, `step ${record.step}, problem ${record.id}`), ` ${what}: `, element("code", {}, text.slice(start, start + 100)));
  };
  const replies = matches.filter(({event, item}) => item === event).length;
  const counted = (count, one, many) => `${count} ${count === 1 ? one : many}`;
  const found = [counted(matches.length - replies, "rollout", "rollouts"), ...(replies ? [counted(replies, "reply", "replies")] : [])];
  const shown = matches.length > MOST_MATCHES ? ` These are the first ${MOST_MATCHES}.` : "";
  $("#matches").replaceChildren(note(`Found ${found.join(" and ")}.${shown}`), element("ul", {}, ...matches.slice(0, MOST_MATCHES).map(lineOf)));
}

// Fills a menu with [value, label] pairs. It gives the value that the place names, or else the usual one, or the first.
function offer(name, choices, usual) {
  const select = $(`#${name}`);
  select.replaceChildren(...choices.map(([value, label]) => element("option", {value}, label)));
  const places = [place.get(name), String(usual)].map((wanted) => choices.findIndex(([value]) => String(value) === wanted));
  select.selectedIndex = places.find((at) => at >= 0) ?? 0;
  return select.value;
}

function showWhatIsKept(run) {
  const steps = new Set(run.records.map((record) => record.step)).size;
  const selection = data.search ? `, and of those only the problems that match “${data.search}”` : "";
  const advice = steps < run.steps && !data.search ? " hintrl report --search looks through all of them." : "";
  $("#kept").textContent = run.steps ? `This page holds ${steps} of the run's ${run.steps} transcribed steps${selection}.${advice}` : "This run has no transcripts.";
}

let shownRecord = [];

function showTranscripts() {
  const name = offer("run", data.transcripts.map(({run}) => [run, run]));
  const run = data.transcripts.find((one) => one.run === name);
  const rollouts = run.records.flatMap((record) => record.events).flatMap((event) => event.rollouts ?? []);
  run.tracks ??= tracksIn(rollouts);
  showWhatIsKept(run);

  const problemsIn = (records) => Map.groupBy(records, (record) => record.id);
  const filters = Object.entries(FILTERS).map(([label, passes]) => [label, `${label} (${problemsIn(run.records.filter(passes)).size})`]);
  const records = run.records.filter(FILTERS[offer("show", [["", "all"], ...filters])] ?? (() => true));
  offer("outcome", [["", "any"], ...[...new Set(rollouts.map((rollout) => rollout.outcome))].sort().map((one) => [one, inWords(one)])]);
  $("#search").value = place.get("search") ?? "";
  showMatches(records);

  const problems = problemsIn(records);
  const id = offer("problem", [...problems].map(([one, its]) => [one, `${one}: ${its[0].question.slice(0, 60)}`]));
  const course = run.records.filter((record) => record.id === id);
  const step = offer("step", course.map((record) => [record.step, `${record.step}: ${stateOf(record)}`]), problems.get(id)?.[0].step);
  const record = course.find((one) => String(one.step) === step);
  $("#course").replaceChildren(record ? courseOf(course, record) : "");

  const title = offer("track", [["", "nothing"], ...run.tracks.map((track) => [track.title, track.title])]);
  showScale(run.tracks.find((track) => track.title === title));
  const found = record && itemsOf(record)[place.get("found")]?.item;
  // The same record keeps the rollouts that the reader has opened.
  if (record === shownRecord[0] && found === shownRecord[1]) document.querySelectorAll("#transcript .rollout").forEach((details) => details.fill());
  else showRecord(record, found);
  shownRecord = [record, found];
}

function buildTranscripts() {
  const forgets = {run: ["problem", "step", "found"], show: ["problem", "step", "found"], problem: ["step", "found"], step: ["found"]};
  for (const name of ["run", "show", "outcome", "problem", "step", "track"]) {
    const forgotten = Object.fromEntries((forgets[name] ?? []).map((other) => [other, ""]));
    $(`#${name}`).onchange = ({target}) => go({...forgotten, [name]: target.value});
  }
  $("#search").oninput = ({target}) => go({search: target.value});
}
