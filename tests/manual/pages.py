"""Reads the manual's examples, and runs them as a user's shell would."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ACTIVATED = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def blocks(language, text):
    return "".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


def loopback_ranks(folder):
    """torchrun meets through a file, so that nothing listens beyond loopback."""
    return {
        "GLOO_SOCKET_IFNAME": "lo",
        "PET_RDZV_BACKEND": "c10d",
        "PET_RDZV_CONF": "store_type=file",
        "PET_RDZV_ENDPOINT": str(folder / "agents"),
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }


def shell(script, folder, status=0, **settings):
    """Gives what the script prints."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    result = subprocess.run(
        ["bash", "-ec", script],
        cwd=folder,
        env=inherited | settings,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    print(result.stdout)  # for pytest's report
    assert result.returncode == status
    return result.stdout
