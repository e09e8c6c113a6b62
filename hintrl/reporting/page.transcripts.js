// One run's transcripts: a search, one problem's course over the run, and what happened to it in one step.
const MOST_MATCHES = 50;
const FATES = {all_wrong: "collapsed, and stayed all wrong", mixed: "collapsed, then mixed", all_right: "collapsed, then all right"};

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
  return `${rollouts.filter((rollout) => rollout.outcome === "correct").length} of ${rollouts.length}`;
}

function folded(heading, text) {
  return element("details", {}, element("summary", {}, heading), element("pre", {}, text));
}

// A long rollout has thousands of tokens, so its body is made when it is opened.
function rolloutDetails(rollout, event, open) {
  const verdict = [rollout.outcome, rollout.extracted, rollout.detail].filter(Boolean).join(": ");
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
    return [element("h3", {}, `Asked for: ${heading}`), folded("message", event.message), element("pre", {}, event.reply)];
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

// `found` is a rollout to open, in place of each group's first.
function showRecord(record, found) {
  if (!record) return $("#transcript").replaceChildren();
  const hints = new Set(record.trained.map((row) => row.taught_under).filter(Boolean));
  $("#transcript").replaceChildren(
    element("pre", {}, `${record.question}\n\nAnswer: ${record.answer}`),
    ...record.events.flatMap((event) => describe(event, found)),
    ...[...hints].flatMap((hint) => [element("h3", {}, "Taught under"), element("pre", {}, hint)]),
  );
}

function offer(select, choices, then) {
  select.replaceChildren(...choices.map(([label]) => element("option", {value: label}, label)));
  select.onchange = () => then(choices[select.selectedIndex]?.[1]);
  select.choose = (value) => {
    select.selectedIndex = choices.findIndex((choice) => choice[1] === value);
    select.onchange();
  };
  select.onchange();
}

function showProblem(records = []) {
  const rowOf = (record) => {
    const samples = record.events.filter((event) => event.kind === "sample" && !event.hint_skipped);
    const counts = [true, false].map((isBare) => samples.filter((event) => (event.hint === null) === isBare).map((event) => correctOf(event.rollouts)).join(", "));
    return [element("button", {onclick: () => $("#step").choose(record)}, record.step), ...counts, stateOf(record)];
  };
  const header = ["step", "correct without a hint", "with a hint", "outcome"];
  $("#course").replaceChildren(records.length ? table([header, ...records.map(rowOf)]) : "");
  offer($("#step"), records.map((record) => [`${record.step}: ${stateOf(record)}`, record]), showRecord);
}

function* matchesIn(run, wanted, outcome) {
  for (const record of run.records) {
    for (const event of record.events) {
      for (const rollout of event.rollouts ?? []) {
        const text = [rollout.text, event.hint ?? "", record.question].find((text) => text.toLowerCase().includes(wanted));
        if (text !== undefined && (!outcome || rollout.outcome === outcome)) yield {record, event, rollout, text};
      }
    }
  }
}

function showMatches(run, byProblem) {
  const wanted = $("#search").value.toLowerCase();
  const outcome = $("#outcome").value;
  if (!wanted && !outcome) return $("#matches").replaceChildren();
  const matches = [...matchesIn(run, wanted, outcome)];
  const lineOf = ({record, event, rollout, text}) => {
    const start = Math.max(text.toLowerCase().indexOf(wanted) - 30, 0);
    const onclick = () => {
      $("#problem").choose(byProblem.get(record.id));
      $("#step").choose(record);
      showRecord(record, rollout);
      $("#transcript .rollout[open]").scrollIntoView({block: "center"});
    };
    const place = element("button", {onclick}, `step ${record.step}, problem ${record.id}`);
    return element("li", {}, place, ` ${titleOf(event)}, ${rollout.outcome}: `, element("code", {}, text.slice(start, start + 100)));
  };
  const shown = matches.length > MOST_MATCHES ? `; these are the first ${MOST_MATCHES}` : "";
  $("#matches").replaceChildren(
    element("p", {className: "note"}, `${matches.length} rollouts match${shown}.`),
    element("ul", {}, ...matches.slice(0, MOST_MATCHES).map(lineOf)),
  );
}

function offerOptional(select, none, values) {
  const chosen = select.value;
  select.replaceChildren(element("option", {value: ""}, none), ...values.map((value) => element("option", {value}, value)));
  select.value = values.includes(chosen) ? chosen : "";
}

function showRun(run) {
  const byProblem = new Map();
  for (const record of run.records) byProblem.set(record.id, [...(byProblem.get(record.id) ?? []), record]);
  const steps = new Set(run.records.map((record) => record.step)).size;
  const selection = data.search ? `, and of those only the problems that match “${data.search}”` : "";
  const advice = steps < run.steps && !data.search ? " hintrl report --search looks through all of them." : "";
  $("#kept").textContent = run.steps ? `This page holds ${steps} of the run's ${run.steps} transcribed steps${selection}.${advice}` : "This run has no transcripts.";

  const rollouts = run.records.flatMap((record) => record.events).flatMap((event) => event.rollouts ?? []);
  offerOptional($("#outcome"), "any", [...new Set(rollouts.map((rollout) => rollout.outcome))].sort());
  offerOptional($("#track"), "nothing", trackTitles(rollouts));
  $("#search").oninput = $("#outcome").onchange = () => showMatches(run, byProblem);
  showMatches(run, byProblem);
  offer($("#problem"), [...byProblem].map(([id, records]) => [`${id}: ${records[0].question.slice(0, 60)}`, records]), showProblem);
}

function showTranscripts() {
  $("#track").onchange = () => document.querySelectorAll("#transcript .rollout").forEach((details) => details.fill());
  offer($("#run"), data.transcripts.map((run) => [run.run, run]), showRun);
}
