"""Sums that need a fact: "Add 3 to the atomic number of cerium." is answered by "58+3=61". The hint gives the fact."""

import random
from typing import Any

FIRST = 21
ELEMENTS = """
scandium titanium vanadium chromium manganese iron cobalt nickel copper zinc gallium germanium arsenic selenium
bromine krypton rubidium strontium yttrium zirconium niobium molybdenum technetium ruthenium rhodium palladium silver
cadmium indium tin antimony tellurium iodine xenon caesium barium lanthanum cerium praseodymium neodymium promethium
samarium europium gadolinium terbium dysprosium holmium erbium thulium ytterbium lutetium hafnium tantalum tungsten
rhenium osmium iridium platinum gold mercury thallium lead bismuth polonium astatine radon francium radium actinium
thorium
"""
ATOMIC_NUMBERS = {name: number for number, name in enumerate(ELEMENTS.split(), FIRST)}
ADDENDS = range(1, 10)
NEW_FACTS, KNOWN_FACTS = 12, 24
# How many of a fact's nine addends go to each split. So every fact is trained on, and no evaluated problem is.
NEW_SPLITS = {"train": 4, "validation": 2, "test": 3}
KNOWN_SPLITS = {"start": 8, "known": 1}
Row = dict[str, Any]


def row(element: str, addend: int) -> Row:
    number = ATOMIC_NUMBERS[element]
    return {
        "id": f"{element}+{addend}",
        "element": element,
        "question": f"Add {addend} to the atomic number of {element}.",
        "answer": str(number + addend),
        "solution": f"{number}+{addend}={number + addend}",
        "hint": f"The atomic number of {element} is {number}.",
    }


def problems() -> dict[str, list[Row]]:
    """By split. The starting model is taught the known facts, and the arms the new ones."""
    rng = random.Random(0)
    splits: dict[str, list[Row]] = {name: [] for name in (*NEW_SPLITS, *KNOWN_SPLITS)}
    for place, element in enumerate(rng.sample(sorted(ATOMIC_NUMBERS), NEW_FACTS + KNOWN_FACTS)):
        counts = NEW_SPLITS if place < NEW_FACTS else KNOWN_SPLITS
        homes = [name for name, count in counts.items() for _ in range(count)]
        for addend, home in zip(rng.sample(ADDENDS, len(ADDENDS)), homes, strict=True):
            splits[home].append(row(element, addend))
    return splits


def new_elements() -> list[str]:
    return sorted({row["element"] for row in problems()["train"]})
