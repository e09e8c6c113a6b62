"""Rewrites an answer's spelling, never its value, into the LaTeX that math-verify reads rightly."""

import re
import unicodedata

_TEXT = re.compile(r"\\(?:text|textbf|textit|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_E_NOTATION = re.compile(r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE]([-+]?\d+)(?![\w.])")
_MANTISSA = re.compile(r"(?<![\d.])(\d*)\.(\d*)\s*(?:\\times|\\cdot|\*)\s*10\^")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_MIXED = re.compile(r"(?<![\w.^/])(\d+)(?: |\\ |\\,)+(\d+)/(\d+)(?![\d.^])")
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
        (r"(?:\\?sqrt|√) ?\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"√ ?(\d+|[a-z])", r"\\sqrt{\1}"),
        (r"(?<![\\a-zA-Z])(ln|log|sin|cos|tan)(?=[\d(_\\]| [\da-z]\b)", r"\\\1 "),
        (r"\\(?:mathrm|text|operatorname) ?\{ ?([ei]) ?\}|\{\\rm ([ei])\}", r" \1\2"),
        (r"\\(?:text|textbf|mathrm|mathbf) ?\{ ?(-?[\d.,/]+) ?\}", r"\1"),
        (r"\\varnothing|∅|^\\\{ ?\\\}$", r"\\emptyset"),
        (r" ?(?:\\text ?\{ ?(?:\\?%|percent) ?\}|\\?%|\bpercent$)", r"\\%"),
        # The parser adds whole numbers that stand side by side, as if they were a mixed fraction.
        (r"(\d|\\[dt]?binom ?\{[^{}]*\} ?\{[^{}]*\}) ?(?=\\[dt]?binom\b)", r"\1 \\cdot "),
        (r"(\\[dt]?binom ?\{[^{}]*\} ?\{[^{}]*\}) ?(?=\d|\\[dt]?frac\b)", r"\1 \\cdot "),
        (r"(?<![\w.^{\\])(\d+) ?(?=(?:\\left)?\( ?(?:\d+|\\[dt]?frac\{\d+\}\{\d+\}) ?(?:\\right)?\))", r"\1 \\cdot "),
        ("²", "^2"),
        ("³", "^3"),
        ("−", "-"),
        ("×", r"\\times "),
        ("π", r"\\pi "),
        ("°", r"^\\circ"),
    ]
]


def normalise(text: str) -> str:
    text = _VULGAR.sub(
        lambda m: " " + unicodedata.normalize("NFKC", m[0]).replace("⁄", "/"), text.translate(_FULL_WIDTH)
    )
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _MIXED.sub(lambda m: f"\\frac{{{int(m[1]) * int(m[3]) + int(m[2])}}}{{{m[3]}}}", text)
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


def top_level_parts(text: str, separators: str) -> list[str]:
    """Split at the separators that stand outside all brackets."""
    parts, depth = [""], 0
    for token in re.findall(r"\\[;,]|.", text):
        depth += (token in "([{") - (token in ")]}")
        if token in separators and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return parts
