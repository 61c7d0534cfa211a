"""Errors for what a card has and Cairn does not."""


def missing(module: str, name: str) -> AttributeError:
    return AttributeError(f"module {module!r} has no attribute {name!r}: Cairn does not provide it")


def refuse_given(function: str, **arguments: object) -> None:
    """None, False, 0 and an empty list all ask for nothing."""
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, int | list | tuple) and not value):
            raise NotImplementedError(f"Cairn's {function} does not take {name}")
