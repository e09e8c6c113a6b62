"""From graded generations to `results.json`, and from that to a table."""

import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from hintrl.evaluation.store import Generation, response_of
from hintrl.grading.grader import Grader
from hintrl.grading.lenient import is_leniently_correct
from hintrl.messages import CallOutcome, Episode
from hintrl.records import Outcome, Problem
from hintrl.support.estimates import Estimate, average, estimate, estimate_reward, majority, pass_at_k

FAILURES = (Outcome.CUT_OFF, Outcome.NO_ANSWER, Outcome.TIMED_OUT, Outcome.CHECKER_ERROR)


def score_task(
    problems: Sequence[Problem], groups: Sequence[Sequence[Generation]], vote: Callable[[Problem, str], str] | None
) -> dict[str, Any]:
    """A task's scores, from its graded generations.

    `vote` gives equal answers one key. Whatever is not correct counts against the score, and is shown by kind.
    """
    k, rows = len(groups[0]), [row for group in groups for row in group]
    hits = [sum(row["correct"] for row in group) for group in groups]
    accuracy = estimate([count / k for count in hits])
    scores = {f"avg@{k}": accuracy}
    for tries in sorted({1, k, *(2**i for i in range(k.bit_length()))}):
        scores[f"pass@{tries}"] = estimate([pass_at_k(k, count, tries) for count in hits])
    if vote and k > 1:
        wrong = [[row["extracted"] for row in group if row["extracted"] and not row["correct"]] for group in groups]
        scores[f"maj@{k}"] = estimate(
            [
                majority(count, [vote(problem, x) for x in answers] if 0 < count <= len(answers) else answers)
                for problem, count, answers in zip(problems, hits, wrong, strict=True)
            ]
        )
    by_level: dict[str, list[float]] = {}
    for problem, count in zip(problems, hits, strict=True):
        if level := re.fullmatch(r"(?:Level )?(\d+)", str(problem.columns.get("level", problem.columns.get("Level")))):
            by_level.setdefault(level[1], []).append(count / k)
    scored = {
        "problems": len(problems),
        "repeats": k,
        "accuracy": accuracy.mean,
        "scores": {name: score._asdict() for name, score in scores.items()},
        "by_level": {level: {**estimate(x)._asdict(), "problems": len(x)} for level, x in sorted(by_level.items())},
        "shares": {str(kind): statistics.fmean(row["outcome"] == kind for row in rows) for kind in FAILURES},
        "mean_tokens": statistics.fmean(len(row["completion_ids"]) for row in rows),
        "by_problem": {problem.id: count / k for problem, count in zip(problems, hits, strict=True)},
    }
    scored.update(_about_rewards(problems, groups))
    episodes = [Episode.from_dict(row["episode"]) for row in rows if "episode" in row]
    if episodes:
        scored["episodes"] = _about_episodes(episodes)
    unscored: dict[str, Any] = {"accuracy": None, "scores": {}, "by_level": {}, "by_problem": {}}
    return {**scored, **unscored} if all(row["outcome"] == Outcome.CHECKER_ERROR for row in rows) else scored


def lenient_scores(
    problems: Sequence[Problem], groups: Sequence[Sequence[Generation]], grader: Grader
) -> dict[str, Any]:
    """The accuracy if an answer need not be marked. A marked answer that is wrong stays wrong."""
    unread = {Outcome.NO_ANSWER, Outcome.CUT_OFF}
    if grader.settings.grader == "exact":  # it takes the whole response for the answer
        unread.add(Outcome.WRONG)

    def share(problem: Problem, group: Sequence[Generation]) -> float:
        again = [response_of(row).text for row in group if row["outcome"] in unread]
        found = sum(is_leniently_correct(grader, problem, said) for said in again)
        return (sum(row["correct"] for row in group) + found) / len(group)

    shares = list(grader.threads.map(share, problems, groups))
    by_problem = {problem.id: found for problem, found in zip(problems, shares, strict=True)}
    return {"lenient": estimate(shares)._asdict(), "lenient_by_problem": by_problem}


def _about_rewards(problems: Sequence[Problem], groups: Sequence[Sequence[Generation]]) -> dict[str, Any]:
    """The mean reward, if a judge or the user's code gave any. A response that got none is left out."""
    given = ([row["reward"] for row in group if "reward" in row] for group in groups)
    by_problem = {problem.id: statistics.fmean(some) for problem, some in zip(problems, given, strict=True) if some}
    if not by_problem:
        return {}
    return {"reward": estimate_reward(list(by_problem.values()))._asdict(), "reward_by_problem": by_problem}


def _about_episodes(episodes: Sequence[Episode]) -> dict[str, Any]:
    outcomes = [outcome for episode in episodes for outcome in episode.call_outcomes]
    return {
        "mean_turns": statistics.fmean(episode.turns for episode in episodes),
        "calls": {str(outcome): outcomes.count(outcome) for outcome in CallOutcome},
    }


def averages(tasks: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    found = {}
    for label, side in (("in_distribution", "in"), ("out_of_distribution", "out")):
        members = {name: task for name, task in tasks.items() if task["distribution"] == side}
        if members and all(task["scores"] for task in members.values()):
            parts = [Estimate(**task["scores"][f"avg@{task['repeats']}"]) for task in members.values()]
            found[label] = {**average(parts)._asdict(), "tasks": list(members)}
    return found


@dataclass(frozen=True)
class Results:
    """What `evaluate` returns: the parts of `results.json` for its tasks. Printed, it is the table."""

    tasks: dict[str, Any]
    averages: dict[str, Any]
    step: int | None = None  # of the checkpoint

    def __str__(self) -> str:
        rows = []
        for name, task in self.tasks.items():
            k, scores = task["repeats"], task["scores"]
            others = [_cell(scores.get(f"{kind}@{k}")) if k > 1 else "" for kind in ("pass", "maj")]
            shares = [f"{100 * share:.1f}" for share in task["shares"].values()]
            rows.append([name, task["problems"], k, _cell(scores.get(f"avg@{k}")) or "no score", *others, *shares])
            rows += [[f"- level {level}", x["problems"], k, _cell(x)] for level, x in task["by_level"].items()]
        rows += [[label.replace("_", " "), "", "", _cell(mean)] for label, mean in self.averages.items()]
        header = ["task", "problems", "k", "avg@k", "pass@k", "maj@k", "cut off", "no answer", "timed out", "error"]
        table = tabulate([row + [""] * (len(header) - len(row)) for row in rows], header, disable_numparse=True)
        lines = [table, "Scores and shares are percentages, with 95% intervals over problems."]
        if self.step is not None:
            lines.append(f"They are those of step {self.step}, from 1 seed of training.")
        lines += [line for name, task in self.tasks.items() for line in _remarks(name, task)]
        return "\n".join(lines)


def _remarks(name: str, task: Mapping[str, Any]) -> Iterator[str]:
    of_all = f"of the {task['problems']} problems of {name}"
    if "reward" in task:
        mean = Estimate(**task["reward"]).as_text()
        yield f"The mean reward on {name} is {mean}, over {len(task['reward_by_problem'])} problems."
    if "lenient" in task and task["lenient"]["mean"] > task["accuracy"] + 1e-9:
        yield f"Under a lenient extraction of answers, {name} has {_cell(task['lenient'])}."
    if task.get("too_long"):
        yield f"{len(task['too_long'])} {of_all} leave no room for a response, and count as cut off."
    if task.get("trained_on") is not None and task["trained_on_is_complete"]:
        yield f"The run trained on {len(task['trained_on'])} {of_all}."
    elif task.get("trained_on") is not None:
        yield f"The run trained on at least {len(task['trained_on'])} {of_all}. Its record is incomplete."
    if "episodes" in task:
        yield _episodes_line(name, task["episodes"])


def _episodes_line(task: str, episodes: Mapping[str, Any]) -> str:
    calls = ", ".join(f"{count:,} {outcome.replace('_', ' ')}" for outcome, count in episodes["calls"].items())
    return f"An episode of {task} took {episodes['mean_turns']:.1f} turns on average. Tool calls: {calls}."


def _cell(score: Mapping[str, float] | None) -> str:
    return f"{100 * score['mean']:.1f} [{100 * score['low']:.1f}, {100 * score['high']:.1f}]" if score else ""
