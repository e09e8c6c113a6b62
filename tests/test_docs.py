import ast
import dataclasses
import functools
import inspect
import re
import shlex
from collections import Counter
from pathlib import Path

import hintrl
from docs.make_config_reference import reference
from hintrl import cli
from hintrl.config import flatten
from tests.manual_check import commands

ROOT = Path(__file__).parents[1]


def test_the_config_reference_is_current_and_whole():
    text = (ROOT / "docs/config.md").read_text()
    assert text == reference() + "\n"
    assert all(f"| `{key}=" in text for key in flatten(hintrl.load_config("base")) if not key.startswith("method"))


def test_every_link_between_pages_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page, anchor)


def test_every_hintrl_command_of_the_manual_parses():
    """tests/manual_check.py runs them."""
    lines = [shlex.split(line) for line in commands(ROOT) if line.startswith("hintrl ")]
    assert len(lines) > 15
    for _, *argv in lines:
        arguments = cli.parse(argv)
        recipe = getattr(arguments, "config", None)
        if recipe and "my_method" not in "".join(argv):
            assert hintrl.load_config(recipe, arguments.overrides).steps


def has(owner, name):
    return hasattr(owner, name) or name in [field.name for field in dataclasses.fields(owner)]


def test_the_reference_has_every_public_name_with_its_arguments():
    page = (ROOT / "docs/library.md").read_text()
    rows = re.findall(r"^\| `([\w.]+)(\(.*?\))?` \| (.*) \|$", page, re.MULTILINE)
    methods = [f"Model.{name}" for name in vars(hintrl.Model) if not name.startswith("_")]
    public = {*hintrl.__all__, *(f"rl.{name}" for name in hintrl.rl.__all__), *methods} - {"rl"}
    commands = {function for function, _ in cli.COMMANDS.values()}
    assert all(f"`{name}`" in page for name in commands)
    assert {name for name, _, _ in rows} | commands == public
    for name, arguments, text in rows:
        thing = functools.reduce(getattr, name.split("."), hintrl)
        if arguments:
            kept = [
                p.replace(annotation=p.empty) for p in inspect.signature(thing).parameters.values() if p.name != "self"
            ]
            assert str(inspect.Signature(kept)).startswith(arguments.removesuffix("...)")), name
        if name in ("Context", "Problem", "Prompt", "Group", "Rollout", "Outcome", "TrainState"):
            assert all(has(thing, member) for member in re.findall(r"`(\w+)`", text)), name


def test_the_manual_lists_what_a_loss_is_given():
    table = (ROOT / "docs/own_method.md").read_text().partition("| field of `group`")[2]
    listed = {name for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall(r"\w+", cell)}
    record = hintrl.rl.LossInputs
    assert listed == {name for name in [*vars(record), *record.__annotations__] if name[0] != "_"} - {"settings"}


def test_the_architecture_follows_a_step_through_at_most_20_files_that_exist():
    step = (ROOT / "docs/architecture.md").read_text().partition("## One step")[2].partition("\n## ")[0]
    files = set(re.findall(r"`([\w/]+\.py)`", step))
    assert 0 < len(files) <= 20
    assert [file for file in files if not (ROOT / "hintrl" / file).exists()] == []


def test_no_class_name_means_two_things():
    sources = [*ROOT.glob("hintrl/**/*.py"), *ROOT.glob("launch/*.py")]
    classes = Counter(
        x.name for file in sources for x in ast.parse(file.read_text()).body if isinstance(x, ast.ClassDef)
    )
    assert [name for name, count in classes.items() if count > 1] == []


def test_nothing_sends_people_to_a_package_index():
    texts = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("hintrl/**/*.py")]
    assert [file for file in texts if re.search(r"install ['\"]?hintrl", file.read_text())] == []
