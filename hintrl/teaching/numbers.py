"""The values that a text states: in digits, as fractions, as percentages, or in English words."""

import re
from collections.abc import Iterator
from fractions import Fraction

_UNITS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_UNITS += "thirteen fourteen fifteen sixteen seventeen eighteen nineteen".split()  # noqa: SIM905
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()  # noqa: SIM905
_WORDS = {word: n for n, word in enumerate(_UNITS)} | {word: 20 + 10 * n for n, word in enumerate(_TENS)}
_PARTS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5}

_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,40})(?:\.\d{1,40})?|\.\d{1,40}"
_NUMERAL = re.compile(
    r"(?P<minus>(?<![\w)}\]] )(?<![\w)}\]])[-−]\$?)?(?:"
    rf"\\[dt]?frac(?:\{{(?P<top>-?(?:{_DIGITS}))\}}\{{(?P<bottom>{_DIGITS})\}}|(?P<t>\d)(?P<b>\d))"
    rf"|(?<![\w.])(?P<plain>{_DIGITS})(?: ?/ ?(?P<under>\d{{1,40}})|[eE](?P<power>-?\d{{1,3}})"
    r"| ?(?:\\times|×) ?10\^\{?(?P<tens>-?\d{1,3})\}?)?(?!\d)"
    r")(?P<percent> ?(?:\\?%|percent))?"
)
_SPELT = re.compile(
    rf"\b(?:(?P<count>{'|'.join(_WORDS)})(?:[- ](?P<unit>{'|'.join(_UNITS[1:10])})\b)?"
    rf"(?:[- ](?P<part>{'|'.join(_PARTS)})s?| (?P<scale>hundred|thousand))?)\b",
    re.IGNORECASE,
)
# A number here counts steps, or is part of a larger term: step 2, x^2, a_2, \sqrt{2}, 2x.
_LABEL_BEFORE = re.compile(
    r"(?:\b(?:step|level|case|part|hint|equation|figure|stage|attempt)s? #?\(?|[\^_]\{?|\\sqrt\{|\}\{|frac\{)$", re.I
)
_TERM_AFTER = re.compile(r"[A-Za-z](?![A-Za-z])|st\b|nd\b|rd\b|th\b|[\^!(]|\\(?:pi|sqrt|theta|alpha|sin|cos)")


def value_of(text: str) -> Fraction | None:
    """The value of a text that is one number and nothing else."""
    match = _NUMERAL.fullmatch(text.strip())
    return _value(match) if match else None


def stated_values(text: str) -> Iterator[tuple[Fraction, str]]:
    """Each value, with its spelling. Labels, list numbers, exponents and coefficients state none."""
    for match in _NUMERAL.finditer(text):
        before = text[max(match.start() - 20, 0) : match.start()]
        after = text[match.end() : match.end() + 8]
        lists = re.search(r"(^|\n|[.:] )[ *(]*$", before) and re.match(r"[.):] ", after)
        if (
            not (lists or _LABEL_BEFORE.search(before) or _TERM_AFTER.match(after))
            and (value := _value(match)) is not None
        ):
            yield value, match[0]
            if match["percent"]:
                yield value / 100, match[0]
    for match in _SPELT.finditer(text):
        count, unit, part, scale = ((match[name] or "").lower() for name in ("count", "unit", "part", "scale"))
        value = Fraction(_WORDS[count] + _WORDS.get(unit, 0), _PARTS.get(part, 1))
        value *= {"hundred": 100, "thousand": 1000}.get(scale, 1)
        is_prose = match[0].lower() in ("zero", "one", "two")  # "one way", "the two sides"
        if not is_prose and not _LABEL_BEFORE.search(text[max(match.start() - 20, 0) : match.start()]):
            yield value, match[0]


def all_values(text: str) -> set[Fraction]:
    """Every number in the text, in any role."""
    bare = {Fraction(digits.replace(",", "")) for digits in re.findall(_DIGITS, text)}
    words = {Fraction(_WORDS[word]) for word in re.findall(r"[a-z]+", text.lower()) if word in _WORDS}
    return bare | words | {value for value, _ in stated_values(text)}


def _value(match: re.Match[str]) -> Fraction | None:
    top = match["top"] or match["t"] or match["plain"]
    bottom = match["bottom"] or match["b"] or match["under"] or "1"
    if not (divisor := Fraction(bottom.replace(",", ""))):
        return None
    value = Fraction(top.replace(",", "")) / divisor * Fraction(10) ** int(match["power"] or match["tens"] or 0)
    return -value if match["minus"] else value
