"""The manual names all that is public, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from support import output_of

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "".join(page.read_text() for page in PAGES)


def unmentioned(names):
    return [name for name in names if not re.search(rf"`[^`\n]*\b{name}\b[^`\n]*`", TEXT)]


def test_each_public_python_name_is_in_the_manual():
    names = output_of("""
        import torch_npu
        print(*torch_npu.__all__, *torch_npu.npu.__all__, *torch_npu.npu.placement.__all__)
    """).split()
    assert "NPUGraph" in names
    assert unmentioned(name for name in names if not name.startswith("_")) == []


def test_each_public_c_function_is_in_the_manual():
    folder = ROOT / "include/cairn"
    headers = re.findall(r'#include "cairn/(\w+\.h)"', (folder / "cairn.h").read_text())
    declarations = "".join((folder / header).read_text() for header in headers)
    names = re.findall(r"^CAIRN_API [^(]*?\bcairn_(\w+)\(", declarations, re.MULTILINE)
    listed = re.findall(r"`(\w+)`", (ROOT / "docs/c-api.md").read_text())
    assert len(names) > 100
    assert set(names) - set(listed) == set()


def test_each_setting_is_in_the_manual():
    sources = [ROOT / "src/base/settings.c", ROOT / "src/memory/pager/options.c"]
    names = re.findall(r'"([A-Z]+(?:_[A-Z]+)+)"', "".join(path.read_text() for path in sources))
    assert "CAIRN_PEER" in names
    assert unmentioned(set(names) - {"XDG_CACHE_HOME"}) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        slugs = [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings]
        assert not anchor or anchor in slugs
