"""Rewrites an answer's spelling, never its value, into the LaTeX that math-verify reads rightly."""

import re

_TEXT = re.compile(r"\\(?:text|textbf|textit|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_E_NOTATION = re.compile(r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE]([-+]?\d+)(?![\w.])")
_MANTISSA = re.compile(r"(?<![\d.])(\d*)\.(\d*)\s*(?:\\times|\\cdot|\*)\s*10\^")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\?\$|\\[()]|(?<!\\)\\[\[\]]|\\displaystyle", ""),
        (r"(?<=\d)[\xa0\u202f\u2009](?=\d{3}\b)", ""),
        (r"\\q?quad\b|~|\s+", " "),
        (r"\{,\}|,\\! ?", ","),
        (r"(?<=\d)\\,(?=\d{3}\b)", ""),
        (r"^ ?\*\*(.*)\*\*[. ]*$", r"\1"),
        (r"(?<!\\right)(?<!\.\.)[.;, ]+$|^ ", ""),
        (r"\*\*", "^"),
        (r"\^(-?\d{2,}|-\d)", r"^{\1}"),
        (r"(?<!\\)sqrt\(([^()]*)\)", r"\\sqrt{\1}"),
        ("−", "-"),
        ("×", r"\\times "),
        ("π", r"\\pi "),
        ("°", r"^\\circ"),
    ]
]


def normalise(text: str) -> str:
    text = text.translate(_FULL_WIDTH)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    if _THOUSANDS.fullmatch(text):
        return text.replace(",", "")
    text = _E_NOTATION.sub(lambda m: f"{m[1]}\\times 10^{{{int(m[2])}}}", text)
    # As a fraction, a mantissa stays exact at any exponent.
    return _MANTISSA.sub(lambda m: f"\\frac{{{int(m[1] + m[2] or 0)}}}{{{10 ** len(m[2])}}}\\times 10^", text).strip()


def word_of(text: str, like: str = "") -> str | None:
    """The answer as a word or an option's letter, in lower case. None if it is maths.

    Bare letters in alphabetical order, or without a vowel, are a product: abc, mgh. Beside a word, any letters are one.
    """
    plain = " ".join(_TEXT.sub(r"\1", text).replace("\\ ", " ").split()).rstrip(".")
    if option := re.fullmatch(r"\(?([A-K])\)?", plain):
        return option[1].lower()
    if not re.fullmatch(r"[^\W\d_]+(?: [^\W\d_]+)*", plain):
        return None
    word = plain.casefold()
    letters = word.replace(" ", "")
    spelt = (
        re.search(r"[aeiou]", word) and any(len(part) > 1 for part in word.split()) and [*letters] != sorted(letters)
    )
    return word if like or spelt or word == "no" or (_TEXT.search(text) and len(word) > 1) else None
