"""`hintrl probe`"""

import functools
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Annotated

from ml_collections import ConfigDict

from hintrl.builder import builder_for, open_grader
from hintrl.checks import check_config
from hintrl.commands.flags import Flag, Overrides, Recipe
from hintrl.config import method_of, resolve_config
from hintrl.data import writer
from hintrl.errors import HintRLError
from hintrl.methods.requests import Context, Method, Steps
from hintrl.parallel import hosts
from hintrl.planning.workload import Workload, measured
from hintrl.records import Problem
from hintrl.rollouts.hint_service import open_hint_service
from hintrl.rollouts.probing import trial
from hintrl.rollouts.statistics import record_visits
from hintrl.rollouts.visit import Fate, Visit
from hintrl.support import storage
from hintrl.support.estimates import Estimate, estimate
from hintrl.support.logs import progress_bar, show_logs
from hintrl.support.tally import Tally
from hintrl.text.prompts import Prompter
from hintrl.training.data_loader import DataLoader, ProblemStream
from hintrl.training.filtering import usable_stream
from hintrl.training.problems import load_streams
from hintrl.training.scoring import score
from hintrl.training.transcript_text import as_text
from hintrl.training.transcripts import Transcriber

PassRate = Annotated[float, Flag("selects the rows to write", "RATE")]
DEFAULT_PROBLEMS = 128
SHOWN = (
    *("hints/checked", "hints/leaked", "hints/too_long"),
    *("teacher/calls", "teacher/failures", "teacher/shortened", "tokens/sampled"),
)
SHOWN_OF_EPISODES = ("tools/calls", "tools/malformed", "tools/failed", "tools/timed_out")
ADVICE = {  # by the commonest fate
    Fate.ALL_WRONG: (
        "These hints mostly leave a group all wrong, so a retry teaches little. hint_distil needs no correct rollout, "
        "and luffy, hpt and sft learn from solutions. Or write stronger hints."
    ),
    Fate.MIXED: (
        "These hints mostly give a mixed group, which suits every method that retries: hint, hint_joined, and those "
        "that train under the hint, as sage and mentor do."
    ),
    Fate.ALL_RIGHT: (
        "These hints mostly make a retry all right, which gives hint, sage and mentor no advantage to learn from. "
        "hint_joined and hint_distil suit them."
    ),
}


@dataclass(frozen=True)
class Probe:
    """What `probe` returns. Printed, it is the summary."""

    problems: int
    collapsed: int
    rescued_by_hints: int
    rescued_by_reroll: int  # by the same method, with its hints blanked
    margin: float  # of the difference between those two, as a share of the collapsed groups, at 95%
    selected: int | None  # rows written
    counts: dict[str, float] = field(repr=False)
    workload: Workload = field(repr=False)  # what `plan` takes from it

    @property
    def fates(self) -> dict[str, float]:
        """The shares of the collapsed groups whose hinted retries were `all_wrong`, `mixed` and `all_right`."""
        return {fate: self.counts[f"collapsed/{fate}"] / max(self.collapsed, 1) for fate in ADVICE}

    def __str__(self) -> str:
        lines = [f"{self.collapsed:,} of {self.problems:,} groups collapsed ({self.collapsed / self.problems:.0%})."]
        if self.collapsed:
            gain = 100 * (self.rescued_by_hints - self.rescued_by_reroll) / self.collapsed
            lines.append(
                f"Hints rescued {self.rescued_by_hints:,} of them. The same method with its hints blanked rescued "
                f"{self.rescued_by_reroll:,}: a gain of {gain:.0f} ± {100 * self.margin:.0f} points."
            )
        if self.counts["collapsed/hinted"]:
            shares = "With their hints, {:.0%} stayed all wrong, {:.0%} became mixed and {:.0%} all right."
            lines.append(shares.format(*self.fates.values()))
            lines.append(ADVICE[max(ADVICE, key=self.fates.__getitem__)])
        lines.append(", ".join(f"{name} {self.counts.get(name, 0):,.0f}" for name in SHOWN))
        if "episode/turns" in self.counts:
            calls = ", ".join(f"{name} {self.counts[name]:,.0f}" for name in SHOWN_OF_EPISODES)
            lines.append(f"An episode took {self.counts['episode/turns']:.1f} turns on average: {calls}")
        if own := [f"{name} {x:.2f}" for name, x in self.counts.items() if name.startswith("method/")]:
            lines.append(", ".join(own))
        like = self.workload
        lengths = f"--median_length={like.median_length} --prompt_length={like.prompt_length}"
        if "episode/turns" in self.counts:
            lengths += f" --turns={like.turns:.1f} --result_length={like.result_length}"
        lines.append(f"To plan a run on these problems: hintrl plan {lengths} --collapsed={like.collapsed:.2f}")
        return "\n".join(lines + ([] if self.selected is None else [f"{self.selected:,} rows were written."]))


@hosts.command
def probe(
    config: Recipe,
    overrides: Overrides = None,
    limit: Annotated[int | None, Flag("problems to sample: 128, or all with --out or at 0", "N")] = None,
    out: Annotated[storage.Name | None, Flag("write the rows, with their pass rates", "FILE")] = None,
    min_pass_rate: PassRate = 0.0,
    max_pass_rate: PassRate = 1.0,
    min_hinted_pass_rate: PassRate = 0.0,
    method: str | Method = "",
    transcripts: Annotated[storage.Name | None, Flag("write all that was asked and said, as text", "FILE")] = None,
) -> Probe:
    """How many groups of `data.train` collapse, and how many of those hints rescue. Nothing is trained.

    A generator has no end, so it gives 128 unless `limit` says otherwise. A mix is sampled by its weights.

    `out` gets the rows whose pass rates lie within the bounds, with those rates as columns.
    """
    show_logs()
    config = resolve_config(config, overrides, method)
    check_config(config)
    if (min_pass_rate, max_pass_rate, min_hinted_pass_rate) != (0, 1, 0) and not out:
        raise HintRLError("Pass rates select the rows that are written, so they need --out.")
    if not 0 <= min_pass_rate <= max_pass_rate <= 1 or not 0 <= min_hinted_pass_rate <= 1 or (limit or 0) < 0:
        raise HintRLError("Pass rates lie between 0 and 1, the lower bound first, and the limit is not negative.")
    if out and config.mix:
        raise HintRLError("--out writes the rows of one source. Probe each source of the mix by itself.")
    if out:
        writer.check_target(storage.locate(out))
    if transcripts:
        writer.make_room_for(storage.locate(transcripts))
    if transcripts and out and storage.locate(transcripts) == storage.locate(out):
        raise HintRLError("--out and --transcripts name the same file. Give each its own.")
    steps_of = method_of(config)
    streams = load_streams(config, steps_of)
    if out:
        writer.check_rows(storage.locate(out), [problem.columns for problem in streams[0].problems])
    if limit is None:
        limit = 0 if out else DEFAULT_PROBLEMS
    visits, prompter = _sample(config, steps_of, streams, limit, hint_all=bool(out))
    if transcripts:
        storage.write_whole(storage.locate(transcripts), "\n".join(_transcript(visit, prompter) for visit in visits))

    rates = [visit.context.memory["probe"] for visit in visits]
    selected = None
    if out:
        rows = [
            writer.with_columns(visit.problem.columns, rate)
            for visit, rate in zip(visits, rates, strict=True)
            if min_pass_rate <= rate["pass_rate"] <= max_pass_rate
            and (rate["hinted_pass_rate"] or 0) >= min_hinted_pass_rate
        ]
        storage.write_whole(storage.locate(out), writer.as_file(storage.locate(out), rows))
        selected = len(rows)
    stuck = [rate for visit, rate in zip(visits, rates, strict=True) if visit.context.memory["collapsed"]]
    hinted, rerolled = ([bool(rate[name]) for rate in stuck] for name in ("hinted_pass_rate", "reroll_pass_rate"))
    gain = estimate(hinted, rerolled) if stuck else Estimate(0, -1, 1)
    tally = Tally()
    record_visits(visits, tally)
    counts = {**tally.values(), "groups/collapsed": len(stuck), "groups/rescued": sum(hinted)}
    fates = [visit.context.memory["fate"] for visit in visits if visit.context.memory["collapsed"]]
    counts.update({f"collapsed/{fate}": fates.count(fate) for fate in ADVICE})
    counts["collapsed/hinted"] = sum(rate["hinted_pass_rate"] is not None for rate in stuck)
    workload = measured([counts], config.rollout.max_new_tokens)
    margin = max(gain.high - gain.mean, gain.mean - gain.low)
    return Probe(len(visits), len(stuck), sum(hinted), sum(rerolled), margin, selected, counts, workload)


def _transcript(visit: Visit, prompter: Prompter) -> str:
    """A visit as text. Only a hinted try can have rescued it, and not one of the control's."""
    memory = visit.context.memory
    record = Transcriber(prompter).record(visit)
    record["collapsed"] = memory["collapsed"]
    record["rescued"] = memory["collapsed"] and bool(memory["probe"]["hinted_pass_rate"])
    record["fate"] = memory["fate"] if memory["collapsed"] else None
    return as_text(record)


def _chosen(streams: Sequence[ProblemStream], seed: int, limit: int) -> list[Problem]:
    """The first problems of a run's order, or all that the files hold."""
    stored = [problem for stream in streams for problem in stream.problems]
    if not any(stream.generator for stream in streams) and not 0 < limit < len(stored):
        return stored
    return [drawn.problem for drawn in DataLoader(streams, seed).take(0, limit or DEFAULT_PROBLEMS, {})]


def _sample(
    config: ConfigDict, method: Method, streams: Sequence[ProblemStream], limit: int, hint_all: bool
) -> tuple[list[Visit], Prompter]:
    problems = [problem for stream in streams for problem in stream.problems]
    with open_grader(config) as grader, open_hint_service(config, grader) as hint_service, ExitStack() as stack:
        grader.check(problems)
        builder = stack.enter_context(closing(builder_for(config, training=False)))
        builder.check_tasks(problems)
        streams = [usable_stream(stream, config, builder.prompter, builder.stop_ids[0], grader) for stream in streams]
        builder = builder.precompiled(training=False)
        actor = builder.actor(grader, hint_service)
        weights = builder.load_weights()
        actor.sampler.use(weights)
        actor.scoring.score = functools.partial(score, builder.policy, builder.packer, weights)

        by_source = {stream.name: stream.problems for stream in streams}
        visits = {}
        for problem in _chosen(streams, config.seed, limit):
            visits[problem.id] = actor.visit(
                problem,
                [config.seed, "probe"],
                step=config.steps,  # the last, when no method is still waiting to start
                total_steps=config.steps,
                problems=by_source[problem.source],
                options=SimpleNamespace(**config.method.to_dict()),
            )

        def probing(problem: Problem, context: Context) -> Steps:
            return trial(method, problem, context, hint_all)

        actor.queue_for_environments(list(visits.values()))
        with progress_bar("probe", len(visits), "problem") as bar:
            actor.scheduler(on_done=lambda _: bar.update()).run(probing, list(visits.values()))
    return list(visits.values()), builder.prompter
