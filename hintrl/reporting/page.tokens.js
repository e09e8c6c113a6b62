// A rollout, token by token. A track is one number for each token.

// Each has its title, and the values at which its colours are fullest. Positive values are blue, and negative ones orange.
const TRACKS = {
  effect: ["log-prob with the hint, less that without", [-3, 3]],
  without_hint: ["log-prob without the hint", [-5, 0]],
  with_hint: ["log-prob with the hint", [-5, 0]],
  advantage: ["advantage", [-2, 2]],
  entropy: ["entropy", [0, 3]],
  teacher: ["the teacher's log-prob", [-5, 0]],
  divergence: ["divergence from the teacher", [0, 2]],
};
const SCORED_TITLES = {entropy: "entropy without the hint", divergence: "KL(with the hint ‖ without)"};

function withEffect(tracks) {
  if (!tracks.with_hint || !tracks.without_hint) return tracks;
  const effect = tracks.with_hint.map((x, n) => x === null || tracks.without_hint[n] === null ? null : x - tracks.without_hint[n]);
  return {...tracks, effect};
}

// Those that the step stored, and then those of a checkpoint.
function tracksOf(byToken) {
  const stored = withEffect(byToken.tracks);
  const scored = withEffect(byToken.scored?.tracks ?? {});
  const found = [];
  for (const [name, [title, fullest]] of Object.entries(TRACKS)) {
    if (stored[name]) found.push({title, fullest, values: stored[name]});
  }
  for (const [name, [title, fullest]] of Object.entries(TRACKS)) {
    if (scored[name]) found.push({title: `checkpoint ${byToken.scored.step}: ${SCORED_TITLES[name] ?? title}`, fullest, values: scored[name]});
  }
  return found;
}

function tracksIn(rollouts) {
  const tracks = rollouts.flatMap((rollout) => rollout.by_token ? tracksOf(rollout.by_token) : []);
  const byTitle = new Map(tracks.map(({title, fullest}) => [title, {title, fullest}]));
  return [...byTitle.values()].sort((a, b) => a.title.startsWith("checkpoint") - b.title.startsWith("checkpoint"));
}

function tint(value, fullest) {
  return `rgba(${value < 0 ? "213, 94, 0" : "0, 114, 178"}, ${0.6 * Math.min(Math.abs(value) / Math.max(-fullest[0], fullest[1]), 1)})`;
}

function showScale(track) {
  $("#scale").hidden = !track;
  if (!track) return;
  const [low, bar, high] = $("#scale").children;
  [low.textContent, high.textContent] = track.fullest;
  const stops = [...new Set([track.fullest[0], 0, track.fullest[1]])].map((value) => tint(value, track.fullest));
  bar.style.background = `linear-gradient(to right, ${stops})`;
}

// Just below the token, or above it where the window ends.
function showBeside(span, rows) {
  const box = $("#token");
  box.replaceChildren(table(rows));
  box.hidden = false;
  const {left, top, bottom} = span.getClientRects()[0];
  const fitsBelow = bottom + 6 + box.offsetHeight <= innerHeight;
  box.style.top = `${fitsBelow ? bottom + 6 : Math.max(top - 6 - box.offsetHeight, 0)}px`;
  box.style.left = `${Math.max(Math.min(left, innerWidth - box.offsetWidth - 20), 0)}px`;
}

function tokenSpan(byToken, tracks, shown, number, isTrained) {
  const span = element("span", {className: "token", tabIndex: -1}, byToken.texts[number]);
  if (shown && isTrained) span.style.background = tint(shown.values[number] ?? 0, shown.fullest);
  span.onmouseenter = span.onfocus = () => {
    const numbers = tracks.map((track) => [track.title, track.values[number]?.toFixed(3) ?? "none"]);
    const heading = [`token ${number + 1}`, JSON.stringify(byToken.texts[number])];
    showBeside(span, [heading, ...(isTrained ? numbers : [["not trained on", ""]])]);
  };
  span.onmouseleave = span.onblur = () => $("#token").hidden = true;
  return span;
}

// A block for each turn, and for what the model was given between two.
function tokenBlocks(byToken, tracks, shown) {
  const mask = byToken.loss_mask?.includes(0) ? byToken.loss_mask : null;
  const blocks = [];
  let turns = 0;
  byToken.texts.forEach((_, number) => {
    const isTrained = !mask || mask[number] === 1;
    if (!number || mask?.[number] !== mask?.[number - 1]) {
      const label = isTrained ? `Turn ${++turns}` : `${number ? "Result" : "Given"}, not trained on`;
      if (mask) blocks.push(element("p", {className: "note turn"}, label));
      blocks.push(element("pre", {className: isTrained ? "" : "untrained"}));
    }
    blocks.at(-1).append(tokenSpan(byToken, tracks, shown, number, isTrained));
  });
  return blocks;
}

// The rollout's text, coloured by the track of that title if one is chosen.
function rolloutBody(rollout, title) {
  if (!rollout.by_token) return [element("pre", {}, rollout.text), ...(title ? [note("This page does not hold this rollout's tokens.")] : [])];
  const tracks = tracksOf(rollout.by_token);
  const shown = tracks.find((track) => track.title === title);
  const blocks = tokenBlocks(rollout.by_token, tracks, shown);
  if (shown || !title) return blocks;
  const advice = rollout.by_token.scored ? "" : " hintrl report --score adds the log-probs with and without the hint.";
  return [...blocks, note(`That was not computed for this rollout.${advice}`)];
}
