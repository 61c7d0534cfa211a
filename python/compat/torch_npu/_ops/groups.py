"""Groups of consecutive rows, whose ends are in a tensor that is never read on the host."""

import torch
from torch import Tensor


class RowGroups:
    """Says which group each of `rows` rows is in. Rows after the last group are in none."""

    def __init__(self, ends: Tensor, rows: int) -> None:
        if ends.shape[0] == 0:
            raise RuntimeError("there should be at least one group")
        passed = torch.arange(rows, device=ends.device)[:, None] >= ends
        self._groups = passed[:, :-1].sum(1)
        self._is_in_none = passed[:, -1]

    def spread(self, table: Tensor) -> Tensor:
        """`table` has a row for each group."""
        return table.index_select(0, self._groups)

    def spread_any(self, table: Tensor | None) -> Tensor | None:
        return None if table is None else self.spread(table)

    def fill_rest(self, rows: Tensor, value: int = 0) -> Tensor:
        """Replaces the rows that are in no group."""
        return rows.masked_fill(self._is_in_none.view(-1, *[1] * (rows.dim() - 1)), value)


def inverse(order: Tensor) -> Tensor:
    """The int32 permutation that undoes an int64 one."""
    counts = torch.arange(order.shape[0], dtype=torch.int32, device=order.device)
    return torch.zeros_like(counts).scatter(0, order, counts)
