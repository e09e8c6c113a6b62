"""The allocator, under the real sampler, with an engine that stores in each page the text that it stands for."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hintrl.sampling.engine import Decoded, DecodeRule
from hintrl.sampling.inputs import Paging
from hintrl.sampling.jobs import Job
from hintrl.sampling.next_token import Choice
from hintrl.sampling.sampler import Sampler

PAGE = 3


def following(text):
    """A model whose next token depends on every earlier one."""
    return hash(tuple(text)) % 1000


class TextEngine(SimpleNamespace):
    """A cell holds the whole text up to its token, as keys and values do. So any stray write changes a result."""

    model = SimpleNamespace(spec=SimpleNamespace(recurrences=(), route_shape=None))

    def use(self, params):
        pass

    def allocate(self, pages, page_tokens, slots):
        self.cells = {}

    def write(self, shard, table, position, token):
        past = [self.cells[shard, table[at // PAGE], at % PAGE] for at in range(position)]
        assert all(text == past[-1][: at + 1] for at, text in enumerate(past))
        self.cells[shard, table[position // PAGE], position % PAGE] = text = (*(past[-1] if past else ()), int(token))
        return text

    def prefill(self, windows):
        for at in np.ndindex(windows.start_BN.shape):
            bare, hint, head, length = (column[at] for column in windows.pieces)
            tokens = [*bare[:head], *hint[:length], *bare[head:]]
            for position, token in zip(range(windows.start_BN[at], windows.end_BN[at]), tokens, strict=False):
                self.write(at[0], windows.table_BNM[at], position, token)

    def copy(self, source_BC, target_BC):
        for shard, number in np.argwhere(target_BC >= 0):
            for offset in range(PAGE):
                self.cells[shard, target_BC[shard, number], offset] = self.cells.get(
                    (shard, source_BC[shard, number], offset)
                )

    def decode(self, slots, with_routes):
        gained = np.minimum(slots.limit_BS - slots.written_BS, self.rule.chunk)
        tokens, written = np.zeros((self.rule.chunk, *gained.shape), int), {}
        for at in np.ndindex(gained.shape):
            token = slots.token_BS[at]
            for step, position in enumerate(range(slots.position_BS[at], slots.position_BS[at] + gained[at])):
                assert written.setdefault((at[0], slots.table_BSM[at][position // PAGE]), at) == at
                token = tokens[step, *at] = following(self.write(at[0], slots.table_BSM[at], position, token))
        return Decoded(gained, Choice(tokens, tokens, tokens))


prompts = st.lists(st.integers(1, 2), min_size=1, max_size=11)
requests = st.tuples(
    prompts, prompts, st.lists(st.integers(1, 20), min_size=1, max_size=5), st.integers(0, 2), st.integers(0, 3)
)


@settings(max_examples=150)
@given(
    st.lists(requests, min_size=1, max_size=8),
    st.integers(1, 3),
    st.integers(1, 16),
    st.integers(1, 40),
    st.integers(1, 5),
)
def test_no_page_is_lost_or_written_by_two_rows(requests, shards, slots, pages, chunk):
    sampler = Sampler(TextEngine(rule=DecodeRule(chunk, 0, 1.0, ())), Paging(shards, slots, pages, PAGE, 2, 8))
    jobs, results = [], {}

    def advance():
        results.update(sampler.advance())
        for shard in sampler.shards:
            assert shard.pages.available + len({page for row in shard.rows for page in row.pages}) == shard.pages.count

    for prompt, bare, limits, step, wait in requests:
        jobs.append(Job(prompt, len(limits), limits, 1.0, 0, bare, step))
        sampler.submit(jobs[-1])
        for _ in range(wait):
            advance() if sampler.busy else sampler.use({})
        if wait == 3:
            sampler.use({})
    while sampler.busy:
        advance()
    for job in jobs:
        text = list(job.prompt)
        for _ in range(20):
            text.append(following(text))
        assert [row.tokens for row in results[job]] == [text[len(job.prompt) :][:limit] for limit in job.limits]


def test_the_youngest_rows_give_way_and_earlier_steps_go_first():
    sampler = Sampler(TextEngine(rule=DecodeRule(3, 0, 1.0, ())), Paging(1, 4, 10, PAGE, 2, 32))
    jobs = [Job([1 + number], 1, 24, 1.0, 0, step=step) for number, step in enumerate([2, 1, 1])]
    for job in jobs:
        sampler.submit(job)
    order = []
    while sampler.busy:
        order += [jobs.index(job) for job, _ in sampler.advance()]
    assert order == [1, 2, 0]
    assert sampler.tally.values()["sampler/set_aside"] >= 2
