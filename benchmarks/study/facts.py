"""One-step word problems that need a fact, such as "How many legs do 7 spiders have?", with a hint that gives it."""

import random
from typing import Any

NUMBERS = range(2, 10)
# Of each fact's eight numbers, how many go to each split. So every fact is trained on, and no evaluated problem is.
SPLITS = {"train": 5, "validation": 1, "test": 2}

# part: "whole=count", with the plural after a slash where adding an s would be wrong
_BODIES = {
    "legs": "spider=8 ant=6 dog=4 chicken=2 horse=4 bee=6 crab=10 duck=2 beetle=6 scorpion=8 tripod=3 cow=4",
    "wheels": "bicycle=2 tricycle=3 car=4 skateboard=4 motorcycle=2",
    "sides": "triangle=3 square=4 pentagon=5 hexagon=6 heptagon=7 octagon=8 nonagon=9 decagon=10",
    "arms": "octopus/octopuses=8 starfish/starfish=5",
    "strings": "violin=4 guitar=6 cello=4 ukulele=4",
    "wings": "bird=2 dragonfly/dragonflies=4",
    "faces": "cube=6 tetrahedron=4 octahedron=8",
    "corners": "cube=8 rectangle=4",
    "edges": "cube=12",
    "toes": "person/people=10",
}
_MEASURES = {
    "days": "week=7 fortnight=14",
    "months": "year=12",
    "seasons": "year=4",
    "years": "decade=10 century/centuries=100",
    "hours": "day=24",
    "minutes": "hour=60",
    "seconds": "minute=60",
    "feet": "yard=3 fathom=6",
    "inches": "foot/feet=12",
    "millimeters": "centimeter=10",
    "centimeters": "meter=100",
    "quarts": "gallon=4",
    "pints": "quart=2 gallon=8",
    "teaspoons": "tablespoon=3",
    "ounces": "pound=16",
    "cents": "nickel=5 dime=10",
    "bits": "byte=8",
    "musicians": "trio=3 quartet=4 quintet=5",
}


def facts() -> list[tuple[str, str, int]]:
    """(the question, with {} for its number; the fact in words; its factor)"""
    found = []
    for table, asking in ((_BODIES, "How many {} do {{}} {} have?"), (_MEASURES, "How many {} are in {{}} {}?")):
        for parts, wholes in table.items():
            for entry in wholes.split():
                names, factor = entry.split("=")
                whole, _, plural = names.partition("/")
                found.append(
                    (asking.format(parts, plural or f"{whole}s"), f"Each {whole} has {factor} {parts}", int(factor))
                )
    return found


def problems() -> dict[str, list[dict[str, Any]]]:
    """By split. `level_1` repeats the hint, so that SAGE gets the same help as HINT."""
    splits: dict[str, list[dict[str, Any]]] = {name: [] for name in SPLITS}
    rng, homes = random.Random(0), [name for name, count in SPLITS.items() for _ in range(count)]
    for question, fact, factor in facts():
        for number, home in zip(rng.sample(NUMBERS, len(NUMBERS)), homes, strict=True):
            hint = f"{fact}, so multiply {number} by {factor}."
            help_columns = {"hint": hint, "level_1": hint} if home == "train" else {}
            splits[home].append({"question": question.format(number), "answer": str(number * factor), **help_columns})
    return splits
