"""Errors for what a card has and Cairn does not."""

import re

_FAMILIES = {
    "the microscaling ops, which need a card's 4-bit and 8-bit floats": r"_mx_|dual_level",
    "the ops that are fused with a collective; call torch.distributed and a plain op in turn": (
        r"all_reduce|reduce_scatter|all_gather|all_to_all|alltoall|distribute_"
        r"|attention_to_ffn|ffn_to_attention"
    ),
}


def missing(module: str, name: str) -> AttributeError:
    families = (own for own, words in _FAMILIES.items() if re.match(f"_?npu(?=_).*({words})", name))
    what = next(families, "it")
    return AttributeError(
        f"module {module!r} has no attribute {name!r}: Cairn does not provide {what}"
    )


def refuse_given(function: str, **arguments: object) -> None:
    """None, False, 0 and an empty list all ask for nothing."""
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, int | list | tuple) and not value):
            raise NotImplementedError(f"Cairn's {function} does not take {name}")
