import re
import shlex
from pathlib import Path

import hintrl
from benchmarks.manual_check import commands
from docs.make_config_reference import reference
from hintrl import cli
from hintrl.config.loading import flatten

ROOT = Path(__file__).parents[1]


def test_the_config_reference_is_current_and_whole():
    text = (ROOT / "docs/config.md").read_text()
    assert text == reference() + "\n"
    assert all(f"| `{key}` |" in text for key in flatten(hintrl.load_config("base")) if not key.startswith("method"))


def test_every_link_between_pages_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)


def test_every_hintrl_command_of_the_manual_parses():
    """benchmarks/manual_check.py runs them."""
    lines = [shlex.split(line) for line in commands(ROOT) if line.startswith("hintrl ")]
    assert len(lines) > 15
    for _, *argv in lines:
        words, overrides = cli._split_overrides(argv)
        recipe = getattr(cli._parser().parse_args(words), "config", None)
        if recipe and "my_method" not in "".join(argv):
            assert hintrl.load_config(recipe, overrides).steps
