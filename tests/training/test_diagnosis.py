"""What a run and the probe say of why nothing is learnt."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hintrl
from hintrl import Context, Sample
from hintrl.demo import cipher
from hintrl.rollouts.statistics import record_visits
from hintrl.rollouts.visit import Visit
from hintrl.support.tally import Tally
from hintrl.training.diagnosis import Alerts, diagnose
from tests.helpers import BARE, PROBLEM, SHORT_RUN, group_of, write_rows

KEYS = {**SHORT_RUN, "data.eval_limit": 8, "checkpoint.keep_best": False}


def visit_of(*outcomes):
    groups = [group_of(some) for some in outcomes]
    return Visit(PROBLEM, Context(), 0, [(Sample(BARE), group) for group in groups], groups[-1:])


@pytest.mark.parametrize(
    "outcomes, fate",
    [
        ([[0, 1]], None),
        ([[0, 0]], "all_wrong"),
        ([[0, 0], [0, 0]], "all_wrong"),
        ([[0, 0], [0, 0], [1, 0]], "mixed"),
        ([[0, 0], [1, 1], [1, 0], [0, 0]], "mixed"),
        ([[0, 0], [0, 0], [1, 1]], "all_right"),
        ([[0, 0], [1, "checker_error"]], "all_right"),
    ],
)
def test_what_became_of_a_group(outcomes, fate):
    assert visit_of(*outcomes).fate == fate


@given(st.lists(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=3), min_size=1, max_size=3), min_size=1))
def test_every_collapsed_group_has_one_fate(visits):
    tally = Tally()
    record_visits([visit_of(*outcomes) for outcomes in visits], tally)
    counts = tally.values()
    assert sum(x for name, x in counts.items() if name.startswith("collapsed/")) == counts["groups/collapsed"]


@pytest.fixture
def whole_answers(tmp_path):
    """Each hint has all five entries, in reverse, so that the leak check lets it pass."""
    rows = cipher.train_rows()
    for row in rows:
        table = dict(zip(row["answer"][::2], row["answer"][1::2], strict=True))
        row["abstract_hint"] = cipher.entries(row["question"][::-1], table)
    return {**KEYS, "data.train": write_rows(tmp_path / "rows.jsonl", rows)}


def test_hints_that_always_work_are_warned_of_unless_the_method_learns_from_them(
    demo_model, whole_answers, tmp_path, said
):
    usual = hintrl.train("demo:hint", tmp_path / "usual", KEYS)
    joined = hintrl.train("demo:hint_joined", tmp_path / "joined", whole_answers)
    assert "teach nothing" not in said.text + str(usual) + str(joined)
    assert joined.totals["collapsed/all_right"] > 30
    assert joined.metrics[1]["groups/learnt_from"] == 12

    blind = hintrl.train("demo:hint", tmp_path / "blind", whole_answers)
    assert blind.totals["groups/rescued"] == 36
    for text in (said.text, str(blind)):
        assert "they teach nothing. hint_joined and hint_distil learn" in text
    assert "step 2: in the last 2 step(s), 24 of 24 groups collapsed" in said.text


def test_the_probe_gives_the_same_three_shares_and_names_methods(demo_model, whole_answers):
    strong = hintrl.probe("demo:hint", whole_answers, limit=16)
    assert strong.fates["all_right"] > 0.8
    assert "hint_joined and hint_distil suit them" in str(strong)
    usual = hintrl.probe("demo:hint", KEYS, limit=16)
    assert usual.fates["all_right"] == 0 < usual.fates["mixed"]
    assert sum(usual.fates.values()) == 1
    assert usual.fates["mixed"] * 16 == usual.rescued_by_hints


@pytest.mark.long
def test_a_real_run_is_told_of_a_low_learning_rate_and_of_no_gradient(demo_model, tmp_path):
    slow = hintrl.train("demo:hint", tmp_path / "slow", {**KEYS, "optim.learning_rate": 1e-7})
    (finding,) = slow.diagnosis
    assert "the weights hardly moved" in finding in str(slow)
    (finding,) = hintrl.train("demo:grpo", tmp_path / "stuck", KEYS).diagnosis
    assert "no gradient, so nothing was learnt: none of 36 problems" in finding


def history(first=0.1, last=0.1, **changed):
    """Forty healthy steps. A function in `changed` takes the share of the run, and None leaves a metric out."""
    healthy = {
        "groups/problems": 8,
        "groups/collapsed": 2,
        "groups/rescued": 1,
        "groups/learnt_from": 6,
        "hints/share": 0.25,
        "optim/grad_norm": 1,
        "optim/weight_change": 0.001,
        "reward/trained": 0.5,
        "reward/unhinted": 0.3,
        "outcome/cut_off": 0.1,
    }
    values = {**healthy, **{name.replace("__", "/"): x for name, x in changed.items()}}
    rows = [{"step": 0, "eval/accuracy": first, "eval/problems": 100}]
    for step in range(1, 41):
        rows.append({"step": step, **{k: x(step / 40) if callable(x) else x for k, x in values.items()}})
    rows[-1].update({"eval/accuracy": last, "eval/problems": 100})
    return rows


def climbs(share):
    return share


@pytest.mark.parametrize(
    "changed, words",
    [
        ({}, "none of the usual causes"),
        ({"groups__learnt_from": lambda share: share == 1}, "only 1 of 320 problems gave a gradient"),
        ({"optim__weight_change": 1e-6}, "by at most 4.0e-05 of their norm"),
        ({"reward__trained": climbs}, "illusion of high rewards: reward/trained rose by 0.90"),
        ({"reward__trained": climbs, "hints__share": 0}, "none of the usual causes"),
        ({"reward__trained": climbs, "reward__unhinted": climbs}, "none of the usual causes"),
        ({"outcome__cut_off": climbs}, "96% of the last steps' rollouts were cut off"),
    ],
)
def test_each_cause_is_named_alone_and_only_where_nothing_was_learnt(changed, words):
    (finding,) = diagnose(history(**changed))
    assert words in finding
    assert diagnose(history(last=0.2, **changed)) == diagnose(history(first=1, last=1, **changed)) == []


def test_a_falling_held_out_loss_is_learning():
    rows = history()
    rows[0]["eval/loss"] = 2.0
    rows[-1]["eval/loss"] = 1.5
    assert diagnose(rows) == []


def test_a_warning_cites_no_reward_that_was_not_measured(said):
    Alerts().review(history(reward__trained=climbs, reward__unhinted=0, rollouts__unhinted=0), 40)
    assert "reward/trained rose by 0.90 under hints" in said.text
    assert "reward/unhinted" not in said.text
    assert "illusion" not in said.text
