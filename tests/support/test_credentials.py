"""Keys are found however people write them, and ordinary code is left as it is."""

import json

import pytest

from hintrl.support import credentials
from tests.helpers import ROOT

KEY = "k3y-0f-mine"
WITH_KEYS = [
    f'API_KEY = "{KEY}"',
    f"api_key: str = '{KEY}'",
    f'client = Client(url, apiKey="{KEY}")',
    f'os.environ["JUDGE_TOKEN"] = "{KEY}"',
    f'os.getenv("JUDGE_KEY", "{KEY}")',
    f'headers = {{"Authorization": "Bearer {KEY}"}}',
    f'headers = {{"x-api-key": "{KEY}"}}',
    f'PASSWORD = (\n    """{KEY}"""\n)',
    f'URL = "https://me:{KEY}@judge.invalid/v1"',
    f'URL = "https://judge.invalid/v1?key={KEY}"',
    f"# was sk-{KEY}",
    f'connect("hf_{KEY}")',
    f"export HF_TOKEN={KEY}",
    json.dumps(json.dumps({"secret": KEY})),
]


@pytest.mark.parametrize("text", WITH_KEYS)
def test_a_key_is_found_and_hidden(text):
    assert KEY not in credentials.hidden_in_text(text)
    assert credentials.line_with_key(f"import os\n{text}") == 2


def test_what_only_may_be_a_key_is_hidden_and_not_refused():
    for text in ['x = "a8Fj39dkLq0vBz71mPw2Xy"', 'password = "letmein"', 'Client(api_key="EMPTY")']:
        assert "[hidden]" in credentials.hidden_in_text(text)
        assert not credentials.line_with_key(text)


def test_ordinary_code_is_left_as_it_is():
    code = (
        'KEY = os.environ["JUDGE_KEY"]\nsorted(rows, key=lambda row: row["level"])\nask(max_tokens=10, author="me")\n'
    )
    assert credentials.hidden_in_text(code) == code
    sources = [*ROOT.glob("hintrl/**/*.py"), *ROOT.glob("configs/**/*.py"), *ROOT.glob("docs/examples/*.py")]
    assert [file for file in sources if credentials.line_with_key(file.read_text())] == []


def test_a_key_among_a_methods_or_a_generators_options_is_not_stored():
    config = {"method.api_key": KEY, "method.template": "The key: {hint}", "data.options": json.dumps({"token": KEY})}
    hidden = {"method.api_key": "[hidden]", "data.options": '{"token": "[hidden]"}'}
    assert credentials.hidden_in_config(config) == {**config, **hidden}


@pytest.mark.parametrize(
    ("url", "variable"),
    [
        ("https://api.openai.com/v1", "OPENAI_API_KEY"),
        ("https://EU.api.openai.com:443/v1", "OPENAI_API_KEY"),
        ("http://api.openai.com/v1", ""),
        ("https://api.openai.com.invalid/v1", ""),
        ("https://notapi.openai.com/v1", ""),
        ("https://proxy.invalid/api.openai.com/v1", ""),
    ],
)
def test_only_openais_own_host_is_given_its_key_unasked(url, variable):
    assert credentials.key_variable(url, "") == variable
    assert credentials.key_variable(url, "MINE") == "MINE"
