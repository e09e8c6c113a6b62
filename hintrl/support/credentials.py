"""Finds keys and passwords in text, so that none is stored, printed or shipped. It needs only the standard library."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from hintrl.errors import HintRLError

HIDDEN = "[hidden]"
OPENAI_VARIABLE = "OPENAI_API_KEY"
_VARIABLE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")
_NAME = (
    r"(?i:(?P<sure>(?:api|access|secret|private)[-_]?key|(?:access|auth)[-_]?token|secret|password|passwd|passphrase)"
    r"|key|token|pwd|auth|authorization|credentials?|signature|cookie)(?![a-z]|S\b)"
)
_NO_KEY = re.compile(r"[A-Z_\d]+|[a-z]+([._][a-z]+)*[._][a-z]*\d{1,2}|(?i:.*(needed|required|dummy|your|hidden).*)")

# Text that is a key wherever it stands: providers' prefixes, a URL's password or key, and a private key.
_KEY = re.compile(
    r"\b(?:(?:sk|pk|rk|hf|gsk|xai|gh[opsu]|github_pat|glpat|xox[abp])[-_](?=[\w-]*[A-Z\d]|[a-z-]{10}[\"'])[\w-]{10,}"
    r"|AKIA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{10,}\.[\w.-]{20,})"
    r"|(?<=Bearer )[\w.+/=-]{8,}"
    r"|(?<=://)[^\s/:@\"']{1,200}:[^\s/@\"'{$]{1,200}(?=@)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=\\\"']*"
)
# A value under a name such as API_KEY: quoted after = or :, or as getenv's default; or unquoted, as in a URL.
_NAMED = re.compile(
    rf"""{_NAME}\w{{0,40}}(?:[\\"'\]]*\s*(?::\s*\w+\s*=|[=!]=|[:=]|(?<=[A-Z]["']),)\s*\(?\s*[rbf]?\\?["']+(?P<quoted>[^"'\\\n]+)"""
    r"""|(?:=|: )(?P<bare>(?=[\w+/-]*\d)[\w+/-]{8,})(?![\w.(\[]))"""
)
_RANDOM = re.compile(r"(?<![\w+])(?=[a-zA-Z+]*\d)(?=[\d+]*[a-zA-Z])[a-zA-Z\d+]{20,}")
_SECRET_FIELD = re.compile(r"key|token|secret|passw|auth|credential|signature|cookie", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"[\w+/-]{20}|Bearer |\b(sk|hf|pk)[-_]")


def hidden_in_text(text: str) -> str:
    """Source code, or any text, without what could be a key by its name or its look. It errs on the side of hiding."""

    def without_value(match: re.Match[str]) -> str:
        return match[0][: match.start(match.lastgroup or 0) - match.start()] + HIDDEN

    return _RANDOM.sub(HIDDEN, _NAMED.sub(without_value, _KEY.sub(HIDDEN, text)))


def without_keys(message: str) -> str:
    """A message without what very likely is a key. Servers echo one that they refuse."""
    return hidden_in_text(message) if line_with_key(message) else message


def secrets_in_json(text: str) -> list[str]:
    """The strings of a JSON object that could be keys, by their name or their look. `${NAME}` is none."""

    def found(value: Any, is_secret: bool) -> list[str]:
        if isinstance(value, dict):
            return [
                x for name, item in value.items() for x in found(item, is_secret or bool(_SECRET_FIELD.search(name)))
            ]
        if isinstance(value, list):
            return [x for item in value for x in found(item, is_secret)]
        if not isinstance(value, str) or _VARIABLE.fullmatch(value.removeprefix("Bearer ")):
            return []
        return [value] if is_secret or _SECRET_VALUE.search(value) or _SECRET_FIELD.search(value) else []

    return found(json.loads(text or "{}"), is_secret=False)


def hidden_in_json(text: str) -> str:
    """A JSON object without those strings."""
    secrets = secrets_in_json(text)

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: hidden(item) for name, item in value.items()}
        if isinstance(value, list):
            return [hidden(item) for item in value]
        return HIDDEN if value in secrets else value

    return json.dumps(hidden(json.loads(text))) if secrets else text


def hidden_in_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted config keys as they may be stored. Of free text, only what very likely holds a key is hidden."""
    stored = dict(config)
    for key, value in config.items():
        if key in ("teacher.extra_body", "judge.extra_body"):
            stored[key] = hidden_in_json(value)
        elif not isinstance(value, str):
            continue
        elif key.endswith("data.options") and line_with_key(value):
            stored[key] = hidden_in_json(value)
        elif key.startswith(("method.", "loss.options.")) and line_with_key(f'{key}="{value}"'):
            stored[key] = HIDDEN
    return stored


def line_with_key(text: str) -> int:
    """The number of the first line that very likely holds a key, or 0. A placeholder such as `EMPTY` is none."""
    places = [match.start() for match in _KEY.finditer(text)]
    for match in _NAMED.finditer(text):
        value = match["quoted"] or match["bare"]
        looks_random = re.search(r"\d", value) and re.search(r"[a-zA-Z]", value)
        if re.fullmatch(r"[^\s<>{}$]{8,}", value) and (match["sure"] or looks_random) and not _NO_KEY.fullmatch(value):
            places.append(match.start())
    return text.count("\n", 0, min(places)) + 1 if places else 0


def with_variables(text: str) -> str:
    """JSON with each `${NAME}` replaced by that environment variable."""

    def value_of(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):
            raise HintRLError(f"extra_body needs the environment variable {match[1]}, which is not set.")
        return json.dumps(os.environ[match[1]])[1:-1]

    return _VARIABLE.sub(value_of, text)


def variables_in(text: str) -> list[str]:
    return _VARIABLE.findall(text)


def key_variable(url: str, named: str) -> str:
    """The environment variable whose key this server may get, or "" if it gets none."""
    address = urlsplit(url)
    is_openai = address.scheme == "https" and f".{address.hostname}".endswith(".api.openai.com")
    return named or (OPENAI_VARIABLE if is_openai else "")
