"""A fair sample of rows that come in batches, in bounded memory."""

import torch
from torch import Tensor

MOST_ENTRIES = 10_000_000


class Reservoir:
    """Gives each row a random key, and keeps the rows with the lowest keys: `MOST_ENTRIES` numbers, or `least` rows."""

    def __init__(self, generator: torch.Generator, least: int = 1) -> None:
        self.least, self.seen, self.room = least, 0, least
        self._generator, self._keys, self._rows = generator, list[Tensor](), list[Tensor]()
        self._held = 0

    def add(self, rows: Tensor) -> None:
        """Take `rows` [N, D] on the CPU."""
        self._keys.append(torch.rand(len(rows), generator=self._generator, dtype=torch.float64))
        self._rows.append(rows)
        self.seen, self._held = self.seen + len(rows), self._held + len(rows)
        self.room = max(MOST_ENTRIES // rows.shape[1], self.least)
        if self._held >= 2 * self.room:
            self.rows()

    def rows(self) -> Tensor:
        """The sample [M, D], in the order in which the rows came."""
        keys, rows = torch.cat(self._keys), torch.cat(self._rows)
        if len(rows) > self.room:
            kept = keys.topk(self.room, largest=False).indices.sort().values
            keys, rows = keys[kept], rows[kept]
        self._keys, self._rows, self._held = [keys], [rows], len(rows)
        return rows
