"""A shard of a model with recurrent layers. Beside its pages, each row has a state, which pages cannot restore.

So a row is prefilled from its first token, whether it is a retry, a later turn, or one that was set aside. Only new
rows that start together, from one prompt, share their prefill and its pages.
"""

from hintrl.sampling.shard import Continuation, Shard


class RecurrentShard(Shard):
    def __init__(self, pages: int, page_tokens: int, chunk_tokens: int, slots: int) -> None:
        super().__init__(pages, page_tokens, chunk_tokens)
        self._slots = slots
        self._round = 0  # of admitting rows, and prefilling them
        self._starting: dict[bytes, int] = {}  # for each prompt that this round prefills, the entry of its state
        self._free_entries: list[int] = []

    def grow(self) -> list[Continuation]:
        """Gives rows their pages, and starts a round, in which the states of rows that have gone are free."""
        set_aside = super().grow()
        taken = {row.entry for row in self.rows}
        self._free_entries = [entry for entry in range(self._slots) if entry not in taken]
        self._starting = {}
        self._round += 1
        return set_aside

    def admit(self, row: Continuation) -> int:
        names = self._shared_names(row)
        if names and names[-1] in self._starting:
            row.entry = self._starting[names[-1]]
        else:
            row.entry = self._free_entries.pop()
        if names:
            self._starting[names[-1]] = row.entry
        return super().admit(row)

    def _shared_names(self, row: Continuation) -> list[bytes]:
        """Names by which a row finds all of its prompt's pages, or none. No later round finds them."""
        names = super()._shared_names(row)
        covers_its_text = row.is_new and len(names) == len(row.names)
        return [b"%d %b %b" % (self._round, names[-1], name) for name in names] if covers_its_text else []
