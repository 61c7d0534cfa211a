"""The figures of an Ascend 910B that libraries such as Liger choose their block sizes by."""

_SPECS = {"UB_SIZE": 192 << 10}  # a vector core's unified buffer, in bytes


def set_current_compile_soc_info(soc_version: str, *_: object, **__: object) -> None:
    """There is only one chip to choose."""


def get_soc_spec(key: str) -> int:
    if key not in _SPECS:
        raise NotImplementedError(f"get_soc_spec({key!r}): Cairn has only {', '.join(_SPECS)}")
    return _SPECS[key]
