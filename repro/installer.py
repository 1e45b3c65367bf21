"""uv ignores pip's configuration, so a user's package mirror is passed to it here.

`noxfile.py` imports this module before any dependency is installed.
"""

import ast
import os
import subprocess
import sys

_UV_VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "proxy": "ALL_PROXY",
}
_SECTIONS = ("global", "install", ":env:")
"""Of `pip config list`, in ascending precedence."""


def get_uv_environment() -> dict[str, str]:
    """Return the variables that give uv the indexes and certificates of pip. A variable that is set is left alone."""
    listing = subprocess.run(
        [sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True, check=False
    )
    settings = dict(line.split("=", 1) for line in listing.stdout.splitlines())
    environment = {}
    for section in _SECTIONS:
        for option, variable in _UV_VARIABLES.items():
            if value := ast.literal_eval(settings.get(f"{section}.{option}", "''")).strip():
                separator = "," if option == "find-links" else " "
                environment[variable] = value if option == "cert" else separator.join(value.split())
    if "UV_EXTRA_INDEX_URL" in environment:  # As pip does, take the best version of all indexes.
        environment["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    return {variable: value for variable, value in environment.items() if variable not in os.environ}
