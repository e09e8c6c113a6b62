import re

from benchmarks.study import facts


def test_no_evaluated_problem_is_trained_on_and_every_fact_is():
    splits = {name: [row["question"] for row in rows] for name, rows in facts.problems().items()}
    everything = [question for questions in splits.values() for question in questions]
    assert len(set(everything)) == len(everything) == 8 * len(facts.facts()) >= 8 * 60
    for questions in splits.values():
        assert {re.sub(r"\d", "{}", question) for question in questions} == {fact[0] for fact in facts.facts()}


def test_a_hint_leads_to_the_answer_and_never_holds_it():
    splits = facts.problems()
    for row in splits["train"]:
        fact, number, factor = re.findall(r"\d+", row["hint"])
        assert fact == factor and number in row["question"] and int(number) * int(factor) == int(row["answer"])
        assert row["answer"] not in (number, factor)
    assert all(row.keys() == {"question", "answer"} for row in splits["validation"] + splits["test"])
