"""Tells a unit from a factor. Where a suffix could be either, it stays part of the value."""

import re

# Between two bars are the names of one unit.
_KNOWN = """mm millimeter millimetre|cm centimeter centimetre|m meter metre|km kilometer kilometre|in inch inches
|ft foot feet|yd yard|mi mile|mg milligram|g gram|kg kilogram|lb lbs pound|oz ounce|ml milliliter millilitre
|l liter litre|s sec second|min minute|h hr hrs hour|day|week|month|yr year|am|pm|mph|kph kmph|cent|dollar usd
|deg degree|rad radian|j joule|n newton|w watt|v volt|k kelvin|c celsius|f fahrenheit|hz hertz|ohm|pa pascal"""
UNITS = {name: names.split()[0] for names in _KNOWN.split("|") for name in names.split()}
_SPELT_OUT = {"mph": "mi h", "kph": "km h", "kmph": "km h", "cc": "cm"}
_FILLERS = {"per", "an", "of", "the", "sq", "square", "squared", "cubic", "cubed", "unit", "units"}
LETTERS = "mshglLNJWVAKCFT"
# These change the value, or hedge it.
_NO_UNIT = {
    *("hundred", "thousand", "million", "billion", "trillion", "dozen", "half", "third", "quarter", "fourth", "tenth"),
    *("pi", "root", "sqrt", "factorial", "plus", "minus", "or", "and", "not", "if", "at", "than", "infinity", "theta"),
}
_MARKED = r"\\(?:text|textrm|mathrm|mbox|operatorname)\s*\{(?:[^\W\d]|[ ./°-]|\\ |\\,|\^\{?-?\d\}?)+\}(?:\^\{?-?\d\}?)?"
_SPACE = r"(?:\\[,;! ]|\s)"
_END = r"(?= ?(?:$|[,;]|\\text\{ ?(?:and|or) ?\}))"
_MARKED_UNIT = re.compile(rf"(?<=[^\s,;=(]){_SPACE}*{_MARKED}(?:(?:{_SPACE}|/|\\cdot)*{_MARKED}){{0,4}}{_END}")
_QUANTITY = r"(?:[a-zA-Z] ?= ?)?-?(?:[\d,]*\.?\d+(?:/\d+)?|\d*\\[dt]?frac\{\d+\}\{\d+\})"
_WORDS = r"[^\W\d]+\.?(?:[ /.-][^\W\d]+\.?){0,3}(?:\^\{?[23]\}?)?"
_NOUN_IN_BRACKETS = re.compile(rf"({_QUANTITY}){_SPACE}+\(((?:(?!\bor\b)[^()+*=<>])+|)\)")
_BARE_UNIT = re.compile(rf"({_QUANTITY})({_SPACE}*)(?:({_WORDS})|\(({_WORDS})\))")


def split_unit(text: str, beside_number: bool = False, is_gold: bool = False) -> tuple[str, str]:
    """The value, and its last unit or "". Beside a plain number, `5 m` is no product.

    A noun in brackets only says what a gold answer counts, as in `17 (quarters)`.
    """
    noun = _NOUN_IN_BRACKETS.fullmatch(text) if is_gold else None
    if noun and (noun[2] in ("", "$", "%", "\\%") or _is_noun(noun[2])):
        return noun[1], noun[2]
    if bare := _BARE_UNIT.fullmatch(text):
        value, space, unit = bare[1], bare[2], bare[3] or bare[4]
        words = _words(unit)
        is_product = len(words) == 1 and [*words[0]] == sorted(set(words[0]))  # as abc, but not eggs
        is_acronym = re.fullmatch("[A-Z]{2,}s", unit)
        spelt = len(words[0]) > 2 and (is_acronym or (re.search("[aeiouy]", words[0]) and not is_product))
        known = (len(words[0]) > 1 and words[0] in UNITS) or unit.lower() in ("a.m", "p.m", "m/s") or words[0] == "sq"
        letter = beside_number and unit[0] in LETTERS and len(words[0]) == 1
        is_unit = ((spelt or letter) and space) or (known and (space or unit in ("cm", "km", "kg", "mm", "ml", "ft")))
        return (value, unit) if is_unit and not _changes_value(words) else (text, "")

    found = []

    def remove(match: re.Match[str]) -> str:
        words = _words(match[0])
        if not words or _changes_value(words):
            return match[0]
        unspaced_letter = len(words) == 1 and len(words[0]) == 1 and not re.search(r"\s|\\[,;]", match[0])
        in_sum = re.search(r"[\w}] ?[-+]", re.sub(r"\^\{-", "", text[: match.start()]))
        if unspaced_letter and (in_sum or not re.search(rf"\{{[{LETTERS}]\}}", match[0])):
            return match[0]
        found.append(" ".join(words))
        return ""

    return _MARKED_UNIT.sub(remove, text), found[-1] if found else ""


def clash(first: str, second: str) -> bool:
    """Whether two answers both have a unit or a noun, and these differ. One may say more, as `brown hens` does."""
    fewer, more = sorted((_names(first), _names(second)), key=len)
    measures = [names & set(UNITS) - {"deg"} for names in (fewer, more)]
    is_other_rate = all(measures) and measures[0] != measures[1]
    return is_other_rate or not fewer <= more


def _names(unit: str) -> set[str]:
    """A unit's words in the singular, with each known one under its shortest name."""
    words = _words(re.sub(r"\b([ap])[. ]m\b", r"\1m", unit.lower()))
    spelt = [part for word in words if word not in _FILLERS for part in _SPELT_OUT.get(word, word).split()]
    return set(map(_name, spelt))


def _name(word: str) -> str:
    singular = word.removesuffix("s") if len(word) > 2 else word
    return UNITS.get(word) or UNITS.get(singular) or _stem(word)


def _stem(noun: str) -> str:
    """What a noun's singular and its plural share."""
    return re.sub(r"(?<=..)(?:ies|es|s|ie|e|y)$", "", noun)


def _is_noun(text: str) -> bool:
    """Whether the text in a gold's brackets is words or a unit, and no factor."""
    is_rate = re.fullmatch(rf"[{LETTERS}](?:/[{LETTERS}])?(?:\^\d)?", text)
    return bool(is_rate) or ("\\" not in text and any(len(word) > 1 for word in _words(text)))


def _words(unit: str) -> list[str]:
    return re.findall(r"[^\W\d]+", re.sub(r"\\[a-zA-Z]+", " ", unit).lower())


def _changes_value(words: list[str]) -> bool:
    return any(word in _NO_UNIT or word.removesuffix("s") in _NO_UNIT for word in words) or words in (
        ["squared"],
        ["cubed"],
    )
