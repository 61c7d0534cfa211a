"""A card's layouts for attention, and the patterns that its `sparse_mode` names.

B is the batch, S the positions, N the heads, D a head's width, H the last two as one, and T the
positions of all sequences, one after another.
"""

from torch import Tensor

UNBOUNDED = 2**31 - 1

MASK_AS_GIVEN, MASK_ONLY, CAUSAL_FROM_START, CAUSAL_FROM_END, BAND_FROM_END = range(5)

# Where the batch, the heads and the positions are, once a tensor has four axes.
_AXES = {
    "BNSD": (0, 1, 2),
    "BSND": (0, 2, 1),
    "BSH": (0, 2, 1),
    "SBH": (1, 2, 0),
    "NBSD": (1, 0, 2),
    "TND": (0, 2, 1),
    "NTD": (0, 1, 2),
    "NSD": (0, 1, 2),
}


def heads_first(name: str, tensor: Tensor, layout: str, heads: int) -> Tensor:
    """A view as [batch, heads, positions, width]. `name` is the argument's."""
    shape = tensor.shape
    if len(shape) != len(layout):
        raise RuntimeError(
            f"a {layout} {name} needs {len(layout)} dimensions, not shape {tuple(shape)}"
        )
    is_joined = layout[-1] == "H"
    if heads < 1 or (shape[-1] % heads if is_joined else shape[layout.index("N")] != heads):
        raise RuntimeError(f"a {layout} {name} of shape {tuple(shape)} lacks {heads} heads")
    if is_joined:
        tensor = tensor.unflatten(-1, (heads, shape[-1] // heads))
    elif len(shape) == 3:
        tensor = tensor.unsqueeze(0)
    return tensor.permute(*_AXES[layout], 3)


def in_layout(tensor: Tensor, layout: str) -> Tensor:
    """The inverse of `heads_first`, as a dense tensor."""
    tensor = tensor.movedim((0, 1, 2), _AXES[layout])
    if layout[-1] == "H":
        return tensor.flatten(-2).contiguous()
    return (tensor[0] if len(layout) == 3 else tensor).contiguous()


def shape_in(layout: str, batch: int, heads: int, positions: int, width: int) -> list[int]:
    sizes = {"B": batch, "N": heads, "S": positions, "T": positions, "D": width, "H": heads * width}
    return [sizes[letter] for letter in layout]


def check_sparse_mode(sparse_mode: int) -> None:
    if not MASK_AS_GIVEN <= sparse_mode <= BAND_FROM_END:
        raise NotImplementedError(f"Cairn has sparse_mode 0 to 4, not {sparse_mode}")


def window_of(sparse_mode: int, before: int, after: int) -> tuple[int, int, bool]:
    """How far back and ahead a query sees, and whether the last query and key are level."""
    if sparse_mode == MASK_ONLY:
        return UNBOUNDED, UNBOUNDED, False
    if sparse_mode in (CAUSAL_FROM_START, CAUSAL_FROM_END):
        before, after = UNBOUNDED, 0
    return before, after, sparse_mode >= CAUSAL_FROM_END
