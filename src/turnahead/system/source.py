"""The commit that this copy of the kit comes from."""

import json
import os
import shutil
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path

COMMIT_VARIABLE = "TURNAHEAD_COMMIT"
"""An image has no git history, so its launcher sets this."""
_CHECKOUT = Path(__file__).parents[3]


@cache
def find_commit() -> str:
    """It ends with `-dirty` if tracked files differ from it, and is `unknown` for a wheel."""
    if commit := os.environ.get(COMMIT_VARIABLE):
        return commit
    if (_CHECKOUT / ".git").exists() and (_CHECKOUT / "src" / "turnahead").is_dir() and shutil.which("git"):
        command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return (
            subprocess.run(command, cwd=_CHECKOUT, capture_output=True, text=True, check=False).stdout.strip()
            or "unknown"
        )
    origins = (
        json.loads(each.read_text("direct_url.json") or "{}") for each in metadata.distributions(name="turnahead")
    )
    return next((origin["vcs_info"]["commit_id"] for origin in origins if "vcs_info" in origin), "unknown")
