"""`hintrl probe`"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from ml_collections import ConfigDict

from hintrl.assembly.checks import check_config
from hintrl.assembly.loading import resolve_config
from hintrl.assembly.parts import assemble
from hintrl.assembly.problems import check_needs, read_problems, within_limit
from hintrl.assembly.settings import settings_from
from hintrl.assembly.teachers import open_tutoring
from hintrl.data import order, writer
from hintrl.errors import HintRLError
from hintrl.evaluation.statistics import paired_margin
from hintrl.grading.grader import Grader, GraderSettings
from hintrl.interface.episode import Episode
from hintrl.interface.method import Context, Method, Sample, Steps
from hintrl.parallel import hosts
from hintrl.planning.workload import Workload, measured
from hintrl.records import Group, Problem, Prompt
from hintrl.rollouts.statistics import record_episodes
from hintrl.support import storage
from hintrl.support.logs import progress_bar, show_logs
from hintrl.support.plugins import load_function
from hintrl.support.tally import Tally

DEFAULT_PROBLEMS = 128


@dataclass(frozen=True)
class Probe:
    """What `probe` returns. Printed, it is the summary."""

    problems: int
    collapsed: int
    rescued_by_hints: int
    rescued_by_reroll: int
    margin: float  # of the difference between those two, as a share of the collapsed groups, at 95%
    selected: int | None  # rows written
    counts: dict[str, float] = field(repr=False)
    workload: Workload = field(repr=False)  # what `plan` takes from it

    def __str__(self) -> str:
        lines = [f"{self.collapsed:,} of {self.problems:,} groups collapsed ({self.collapsed / self.problems:.0%})."]
        if self.collapsed:
            gain = 100 * (self.rescued_by_hints - self.rescued_by_reroll) / self.collapsed
            lines.append(
                f"Hints rescued {self.rescued_by_hints:,} of them. A plain re-roll of as many rollouts rescued "
                f"{self.rescued_by_reroll:,}: a gain of {gain:.0f} ± {100 * self.margin:.0f} points."
            )
        names = (
            "hints/checked",
            "hints/leaked",
            "hints/too_long",
            "teacher/calls",
            "teacher/failures",
            "tokens/sampled",
        )
        lines.append(", ".join(f"{name} {self.counts.get(name, 0):,.0f}" for name in names))
        like = self.workload
        lengths = f"--median_length={like.median_length} --prompt_length={like.prompt_length}"
        lines.append(f"To plan a run on these problems: hintrl plan {lengths} --collapsed={like.collapsed:.2f}")
        return "\n".join(lines + ([] if self.selected is None else [f"{self.selected:,} rows were written."]))


@hosts.command
def probe(
    config: str | ConfigDict,
    overrides: Mapping[str, Any] | None = None,
    limit: int | None = None,
    out: storage.Name | None = None,
    min_pass_rate: float = 0.0,
    max_pass_rate: float = 1.0,
    min_hinted_pass_rate: float = 0.0,
    method: str | Method = "",
) -> Probe:
    """Samples `limit` problems of `data.train`, without training: 128 by default, all with `out` or at 0.

    `out` gets the rows whose pass rates lie within the bounds, with those rates as columns.
    """
    show_logs()
    config = resolve_config(config, overrides, method)
    check_config(config)
    if (min_pass_rate, max_pass_rate, min_hinted_pass_rate) != (0, 1, 0) and not out:
        raise HintRLError("Pass rates select the rows that are written, so they need --out.")
    if not 0 <= min_pass_rate <= max_pass_rate <= 1 or not 0 <= min_hinted_pass_rate <= 1 or (limit or 0) < 0:
        raise HintRLError("Pass rates lie between 0 and 1, the lower bound first, and the limit is not negative.")
    if out:
        writer.check_target(storage.locate(out))
    steps_of, problems = load_function(config.method_function, "The method"), read_problems(config, config.data.train)
    check_needs(config, steps_of, problems)
    if out:
        writer.check_rows(storage.locate(out), [problem.columns for problem in problems])
    episodes = _sample(
        config, steps_of, problems, limit if limit is not None else 0 if out else DEFAULT_PROBLEMS, bool(out)
    )

    rates = [episode.context.memory["probe"] for episode in episodes]
    selected = None
    if out:
        rows = [
            writer.with_columns(episode.problem.columns, rate)
            for episode, rate in zip(episodes, rates, strict=True)
            if min_pass_rate <= rate["pass_rate"] <= max_pass_rate
            and (rate["hinted_pass_rate"] or 0) >= min_hinted_pass_rate
        ]
        writer.write_rows(storage.locate(out), rows)
        selected = len(rows)
    pairs = [
        (bool(r["hinted_pass_rate"]), bool(r["reroll_pass_rate"])) for r in rates if r["reroll_pass_rate"] is not None
    ]
    tally = Tally()
    record_episodes(episodes, tally)
    hinted, rerolled = (sum(pair[side] for pair in pairs) for side in (0, 1))
    counts = {**tally.values(), "groups/collapsed": len(pairs), "groups/rescued": hinted}
    workload = measured([counts], config.rollout.max_new_tokens)
    return Probe(len(episodes), len(pairs), hinted, rerolled, paired_margin(pairs), selected, counts, workload)


def _sample(config: ConfigDict, method: Method, problems: list[Problem], limit: int, hint_all: bool) -> list[Episode]:
    with Grader(settings_from(GraderSettings, config.reward)) as grader, open_tutoring(config, grader) as tutoring:
        grader.check(problems)
        parts = assemble(config)
        problems = within_limit(problems, parts.prompter, config.data.train)
        chosen = order.take(problems, config.seed, 0, limit) if 0 < limit < len(problems) else problems
        actor = parts.actor(grader, tutoring)
        actor.sampler.use(parts.load_weights())
        # As in the last step, when no method is still waiting to start.
        known = {"step": config.steps, "total_steps": config.steps, "problems": problems}
        episodes = {
            p.id: actor.episode(p, [config.seed, "probe"], options=SimpleNamespace(**config.method.to_dict()), **known)
            for p in chosen
        }

        def probing(problem: Problem, context: Context) -> Steps:
            yield from method(problem, context)
            return (yield from _controls(episodes[problem.id], hint_all))

        with progress_bar("probe", len(episodes), "problem") as bar:
            actor.scheduler(on_done=lambda _: bar.update()).run(probing, list(episodes.values()))
    return list(episodes.values())


def _controls(episode: Episode, hint_all: bool) -> Steps:
    """Samples what the method did not: a bare group, a group with the stored hint, and an equal re-roll."""
    bare, hints = Prompt(episode.problem), episode.problem.hints

    def helped() -> list[Group]:
        return [g for g in episode.sampled if g.rollouts[0].sampled_under.help]

    first = next((group for group in episode.sampled if not group.hinted), None) or (yield Sample(bare))
    if hints and (first.collapsed or hint_all) and not helped() and hints[0] not in episode.leaks:
        yield Sample(bare.with_hint(hints[0]))
    reroll = None
    if first.collapsed:
        reroll = (yield Sample(bare, sum(len(group.rollouts) for group in helped()) or None)).accuracy
    episode.context.memory["probe"] = {
        "pass_rate": first.accuracy,
        "hinted_pass_rate": _pass_rate(helped()),
        "reroll_pass_rate": reroll,
    }
    return []


def _pass_rate(groups: Sequence[Group]) -> float | None:
    return Group(tuple(rollout for group in groups for rollout in group.rollouts)).accuracy if groups else None
