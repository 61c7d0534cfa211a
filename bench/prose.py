"""English that every machine has: Python's help, and the repository's licence."""

import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from jobs import Tokens

_TOPICS = ("types", "objects", "execmodel")  # the first is the longest, at over 5,000 tokens


def passages(tokenizer: Any) -> list[Tokens]:
    texts = [*map(topics.__getitem__, _TOPICS), (Path(__file__).parents[1] / "LICENSE").read_text()]
    plain = [" ".join(re.sub(r"[*=]+|-{3,}", "", text).split()) for text in texts]
    return [tuple(own) for own in tokenizer(plain, add_special_tokens=False).input_ids]
