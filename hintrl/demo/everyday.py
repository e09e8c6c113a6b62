"""Everyday tasks that a small model fails when it answers at once, and can solve when it writes out its steps."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from hintrl.data.columns import Unusable
from hintrl.data.generated import GYM_PREFIX, SEEDS, GymGenerator
from hintrl.errors import HintRLError, suggest
from hintrl.support.run_state import RunState
from hintrl.support.seeding import derive_seed

GOODS = ["pen", "cup", "hat", "dog", "key", "fig", "map", "jar", "bed", "owl", "net", "rug", "van", "egg", "gem"]
GOODS += ["kite", "lamp", "nest", "pear", "ring", "sock", "tent"]
NOUNS = [*GOODS, "box", "fox", "moon", "wolf"]
HINTS = ("advice", "example", "first_step")
TEST_PARTS = 5  # one question in five is kept for tests


class Worked(NamedTuple):
    question: str
    steps: list[str]
    answer: int

    @property
    def solution(self) -> str:
        return "\n".join([*self.steps, f"The answer is {self.answer}."])


class EverydayTask(NamedTuple):
    draw: Callable[[random.Random, int], Worked]  # at a size, which is its difficulty
    advice: str
    largest_size: int = 24

    def hint(self, kind: str, worked: Worked, other: Worked) -> str:
        """The hint of that kind for `worked`. An example shows the `other` problem."""
        if kind == "example":
            return f"Work as in this example.\n{other.question}\n{other.solution}"
        return self.advice if kind == "advice" else f"Start with this step.\n{worked.steps[0]}"


def running_total(first: int, changes: list[int]) -> list[str]:
    """One step for each change."""
    totals = itertools.pairwise(itertools.accumulate(changes, initial=first))
    sums = [f"{before} {'+' if after > before else '-'} {abs(after - before)} = {after}" for before, after in totals]
    return in_order(sums)


def in_order(steps: list[str]) -> list[str]:
    """The steps as sentences. A bare equation looks like a finished answer, and a small model stops after it."""
    return [f"{'Then' if number else 'First'}, {step}." for number, step in enumerate(steps)]


def count_words(rng: random.Random, size: int) -> Worked:
    """A list of between half of `size` and `size` words."""
    words = rng.sample(NOUNS, rng.randint(size // 2, size))
    steps = [f"{number}. {word}" for number, word in enumerate(words, 1)]
    return Worked(f"How many words are in this list: {', '.join(words)}?", steps, len(words))


def add_up(rng: random.Random, size: int) -> Worked:
    """A number of two digits, and `size` digits to add to it."""
    first = rng.randint(10, 89)
    digits = [rng.randint(2, 9) for _ in range(size)]
    question = f"What is {' + '.join(map(str, [first, *digits]))}?"
    return Worked(question, running_total(first, digits), first + sum(digits))


def stock(rng: random.Random, size: int) -> Worked:
    """A shop's stock after `size` deliveries and sales."""
    item = rng.choice(GOODS)
    first = rng.randint(10 * size, 10 * size + 69)
    changes = [rng.choice([-1, 1]) * rng.randint(2, 9) for _ in range(size)]
    events = ", then ".join(f"{'gets' if change > 0 else 'sells'} {abs(change)}" for change in changes)
    question = f"A shop has {first} {item}s. It {events}. How many {item}s does it have now?"
    return Worked(question, running_total(first, changes), first + sum(changes))


def bill(rng: random.Random, size: int) -> Worked:
    """The cost of `size` kinds of item."""
    items = [(item, rng.randint(2, 9), rng.randint(2, 9)) for item in rng.sample(GOODS, size)]
    bought = " and ".join(f"{count} {item}s at ${price} each" for item, count, price in items)
    costs = [count * price for _, count, price in items]
    steps = [f"the {item}s cost {count} * {price} = {count * price}" for item, count, price in items]
    steps.append(f"the total is {' + '.join(map(str, costs))} = {sum(costs)}")
    return Worked(f"What is the cost of {bought}?", in_order(steps), sum(costs))


def minutes(rng: random.Random, size: int) -> Worked:
    """Up to `size` hours, and some minutes."""
    hours = rng.randint(2, size)
    rest = rng.randint(2, 59)
    steps = [f"{hours} hours are {hours} * 60 = {hours * 60} minutes", f"{hours * 60} + {rest} = {hours * 60 + rest}"]
    return Worked(f"How many minutes are {hours} hours and {rest} minutes?", in_order(steps), hours * 60 + rest)


def gym_row(name: str, rng: random.Random, **options: int) -> Mapping[str, Any]:
    """A row of one of reasoning-gym's generators, which need the `gym` extra."""
    found = GymGenerator(GYM_PREFIX + name, options).problem(rng.randrange(SEEDS), RunState())
    if isinstance(found, Unusable):
        raise HintRLError(f"{name} gave no problem: {found}.")
    return found.columns


def chain_sum(rng: random.Random, size: int) -> Worked:
    """reasoning-gym's sums and differences, of `size` numbers of two digits."""
    row = gym_row("chain_sum", rng, min_terms=size, max_terms=size, min_digits=2, max_digits=2)
    first, *changes = map(int, row["metadata"]["expression"].replace("- ", "-").replace("+ ", "").split())
    return Worked(row["question"], running_total(first, changes), int(row["answer"]))


TASKS = {
    "count_words": EverydayTask(
        count_words, "Write a numbered list, with a word on each line. Its last number is the count."
    ),
    "add_up": EverydayTask(
        add_up, "Work step by step. First add the first two numbers, then add the next to that sum."
    ),
    "stock": EverydayTask(
        stock, "Work step by step. Add what the shop gets and subtract what it sells, in their order."
    ),
    "bill": EverydayTask(
        bill, "Work step by step. First multiply each count by its price, then add the products.", len(GOODS)
    ),
    "minutes": EverydayTask(
        minutes, "Work step by step. First multiply the hours by sixty, then add the other minutes."
    ),
    "chain_sum": EverydayTask(
        chain_sum, "Work step by step. First combine the first two numbers, then go on from that result."
    ),
}


def is_for_tests(question: str) -> bool:
    """Whether training never has this question. These tasks have so few that chance alone would not keep them apart."""
    return derive_seed("test", question) % TEST_PARTS == 0


def problem(seed: int, task: str = "add_up", size: int = 2, hint: str = "first_step") -> dict[str, Any]:
    """A row to train on, with its worked solution and one kind of hint."""
    for name, given, known in (("task", task, TASKS), ("hint", hint, HINTS)):
        if given not in known:
            raise HintRLError(f"There is no everyday {name} {given!r}. {suggest(str(given), known)}")
    largest = TASKS[task].largest_size
    if not (isinstance(size, int) and 2 <= size <= largest):
        raise HintRLError(f"The size of {task} is a whole number from 2 to {largest}, and cannot be {size!r}.")
    drawn = (worked for worked in _endless(task, size, seed) if not is_for_tests(worked.question))
    worked, other = itertools.islice(drawn, 2)
    row = {"question": worked.question, "answer": worked.answer, "solution": worked.solution}
    return {**row, "hint": TASKS[task].hint(hint, worked, other)}


def rows_to_test(task: str, size: int, count: int) -> list[dict[str, Any]]:
    """So many different problems, none of which `problem` ever gives. A task that has fewer gives those."""
    answers: dict[str, int] = {}
    for worked in itertools.islice(_endless(task, size, seed=0), 20 * TEST_PARTS * count):
        if is_for_tests(worked.question):
            answers[worked.question] = worked.answer
        if len(answers) == count:
            break
    return [{"question": question, "answer": answer} for question, answer in answers.items()]


def _endless(task: str, size: int, seed: int) -> Iterator[Worked]:
    rng = random.Random(seed)
    while True:
        yield TASKS[task].draw(rng, size)
