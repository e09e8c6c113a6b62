// A rollout, token by token. A track is one number for each token.

// Each has its title, and the size at which its colour is fullest. Positive values are blue, and negative ones orange.
const TRACKS = {
  effect: ["log-prob with the hint, less that without", 3],
  without_hint: ["log-prob without the hint", 5],
  with_hint: ["log-prob with the hint", 5],
  advantage: ["advantage", 2],
  entropy: ["entropy", 3],
  teacher: ["the teacher's log-prob", 5],
  divergence: ["divergence from the teacher", 2],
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

function trackTitles(rollouts) {
  const titles = new Set(rollouts.flatMap((rollout) => rollout.by_token ? tracksOf(rollout.by_token).map((track) => track.title) : []));
  return [...titles].sort((a, b) => a.startsWith("checkpoint") - b.startsWith("checkpoint"));
}

function tokenSpan(byToken, tracks, shown, number) {
  const span = element("span", {className: "token", tabIndex: -1}, byToken.texts[number]);
  if (byToken.loss_mask && !byToken.loss_mask[number]) {
    span.className = "context";  // a tool's result, which the model did not write
    return span;
  }
  const value = shown?.values[number] ?? 0;
  const strength = 0.6 * Math.min(Math.abs(value) / (shown?.fullest ?? 1), 1);
  span.style.background = `rgba(${value < 0 ? "213, 94, 0" : "0, 114, 178"}, ${strength})`;
  span.onmouseenter = span.onfocus = () => {
    const rows = tracks.map((track) => [track.title, track.values[number]?.toFixed(3) ?? "not finite"]);
    $("#token").replaceChildren(table([[`token ${number + 1}`, JSON.stringify(byToken.texts[number])], ...rows]));
  };
  return span;
}

// The rollout's text, coloured by the track of that title if one is chosen.
function rolloutBody(rollout, title) {
  const plain = element("pre", {}, rollout.text);
  if (!title) return [plain];
  if (!rollout.by_token) return [plain, element("p", {className: "note"}, "This page does not hold this rollout's tokens.")];
  const tracks = tracksOf(rollout.by_token);
  const shown = tracks.find((track) => track.title === title);
  const tokens = element("pre", {onmouseleave: () => $("#token").replaceChildren()});
  rollout.by_token.texts.forEach((_, number) => tokens.append(tokenSpan(rollout.by_token, tracks, shown, number)));
  if (shown) return [tokens];
  const advice = rollout.by_token.scored ? "" : " hintrl report --score adds the log-probs with and without the hint.";
  return [tokens, element("p", {className: "note"}, `That was not computed for this rollout.${advice}`)];
}
