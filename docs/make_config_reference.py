"""Prints docs/config.md, from the keys and the presets: python docs/make_config_reference.py > docs/config.md"""

import math

import hintrl
from hintrl.config import flatten
from hintrl.keys import DEFAULTS, KEYS
from hintrl.methods.declarations import presets
from hintrl.support.options import Option, Role

INTRODUCTION = """# Config reference

Set a key with `--config.KEY=VALUE`. This page is generated from `hintrl/keys.py`. A number is finite and not negative
unless its bounds say otherwise. These marks follow a key's meaning:

- `resume`: it may change when a run resumes. A model or a file may move, but not change.
- `source`: a source of a [mix](tasks.md#mixes) may set its own.
- `workdir`, `export`: an evaluation takes it from a workdir, or from an export too.
"""
MARKS = {
    "resume": Role.RESUMABLE | Role.NEUTRAL,
    "source": Role.PER_SOURCE,
    "workdir": Role.INHERITED,
    "export": Role.EXPORTED,
}
SIGNS = {"at_least": "≥", "above": ">", "at_most": "≤", "below": "<"}


def shown(value: object) -> str:
    return repr(value).replace("|", "\\|")


def meaning_of(option: Option) -> str:
    """The option's meaning, with its choices, its bounds and its marks."""
    bounds = {kind: bound for kind, bound in option.bounds().items() if (kind, bound) != ("at_least", 0)}
    notes = [*map(str, option.choices)]
    notes += [
        f"{SIGNS[kind]}{bound:,}" if math.isfinite(bound) else "signed"
        for kind, bound in bounds.items()
        if bound < math.inf
    ]
    if option.must_be and len(option.must_be[0]) < 40:
        notes.append(option.must_be[0])
    marks = [f"`{mark}`" for mark, roles in MARKS.items() if option.role & roles]
    return " ".join([option.meaning, *([f"({', '.join(notes)})"] if notes else []), *marks])


def settings_of(preset: str) -> str:
    """The keys that a preset changes. Of a long text, only the key."""
    own = flatten(hintrl.load_config(f"base:{preset}"))
    changed = [key for key in sorted(own) if own[key] != DEFAULTS.get(key) and not key.startswith("method_")]
    return " ".join(f"`{key}={shown(own[key])}`" if len(shown(own[key])) < 70 else f"`{key}`" for key in changed)


def reference() -> str:
    lines = [INTRODUCTION, "| key and default | meaning |", "|---|---|"]
    lines += [f"| `{name}={shown(option.default)}` | {meaning_of(option)} |" for name, option in KEYS.items()]
    lines += ["", "## What each preset sets", "", "The long templates are in `hintrl/teaching/wording.py`.", ""]
    lines += ["| preset | keys |", "|---|---|", *(f"| `{preset}` | {settings_of(preset)} |" for preset in presets())]
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference())
