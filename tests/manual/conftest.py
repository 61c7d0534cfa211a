import os
import subprocess

import pytest

from pages import ROOT

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """Of the last commit."""
    folder = tmp_path_factory.mktemp("manual") / "cairn"
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    return folder
