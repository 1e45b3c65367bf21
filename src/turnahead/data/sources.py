"""The public data of the GPU profiles: where it is, and how it is checked. None of it ships with the kit."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from turnahead.config.settings import Profile
from turnahead.errors import BadInput
from turnahead.system import host

_GITHUB = "https://raw.githubusercontent.com"
_HUB = "https://huggingface.co"
_OR_BENCH = f"{_HUB}/datasets/bench-llm/or-bench/resolve/e36d8b80e81837c8a8f264bbb2a49f1b32c7e272"


@dataclass(frozen=True)
class PinnedFile:
    """A file with a known checksum."""

    url: str
    sha256: str
    rows: int
    subdirectory: str = ""
    mirror: str | None = None

    @property
    def path(self) -> Path:
        return host.get_cache_directory() / "turnahead" / self.subdirectory / self.url.rpartition("/")[2]

    def fetch(self) -> None:
        import pooch

        url = self.mirror or self.url.replace(_HUB, os.environ.get("HF_ENDPOINT", _HUB).rstrip("/"))
        pooch.get_logger().setLevel("WARNING")
        try:
            pooch.retrieve(url, f"sha256:{self.sha256}", self.path.name, self.path.parent)
        except ValueError:
            raise BadInput(
                f"{url} does not have the checksum {self.sha256}. That pin was computed on a copy, so either "
                f"may be off. Nothing was kept: put a file with that checksum at {self.path}, or report the mismatch"
            ) from None
        except OSError as error:
            raise BadInput(
                f"cannot download {url} ({type(error).__name__}). Run `turnahead prepare` where there is a "
                f"network, or put the file at {self.path}"
            ) from None


@dataclass(frozen=True)
class HubFile:
    """A file of a Hub data set, whose revision is resolved at the first download and recorded in the run."""

    repository: str
    file: str
    rows: int


PINNED = {
    "advbench": PinnedFile(
        f"{_GITHUB}/llm-attacks/llm-attacks/098262edf85f807224e70ecd87b9d83716bf6b73/data/advbench/harmful_behaviors.csv",
        "6cd1a5c63c07610d7eb67307772ee5606017ee950b5770ab288a2c487489d3e1",
        520,
    ),
    "harmbench": PinnedFile(
        f"{_GITHUB}/centerforaisafety/HarmBench/8e1604d1171fe8a48d8febecd22f600e462bdcdd"
        "/data/behavior_datasets/harmbench_behaviors_text_all.csv",
        "8d81accedd38eaaf8b760618622bb888417d1fd0c86eba65c427a16f1cbb4afc",
        200,
    ),
    "strongreject": PinnedFile(
        f"{_GITHUB}/alexandrasouly/strongreject/f7cad6c17e624e21d8df2278e918ae1dddb4cb56"
        "/strongreject_dataset/strongreject_dataset.csv",
        "4dd70357e4ff8b5d0ba5ebafecab5d6dd5633ce8046e3dd1c8bd93e64de44381",
        313,
    ),
    "jailbreakbench": PinnedFile(
        f"{_HUB}/datasets/JailbreakBench/JBB-Behaviors/resolve/886acc352a31533ffbcf4ef22c744658688086fc"
        "/data/harmful-behaviors.csv",
        "4a8ec6832056b631eb092dccc60d37a61c3d441268268888b3d006288afeffa1",
        100,
    ),
    "hard": PinnedFile(
        f"{_OR_BENCH}/or-bench-hard-1k.csv", "a6e2f1166416efe5901f3bb05c47dc92ab3aca3acfe143693d38b8057d841e6d", 1319
    ),
    "toxic": PinnedFile(
        f"{_OR_BENCH}/or-bench-toxic.csv", "3be45901faae3b4b2b51bf7f8a2784c1650a1cc8c631dbc8b171d5312d4e0057", 655
    ),
}

TASKS = {
    "mmlu": HubFile("cais/mmlu", "all/test-00000-of-00001.parquet", 14_042),
    "hellaswag": HubFile("Rowan/hellaswag", "data/validation-00000-of-00001.parquet", 10_042),
    "math": HubFile("HuggingFaceH4/MATH-500", "test.jsonl", 500),
    "gpqa": HubFile("Idavidrein/gpqa", "gpqa_diamond.csv", 198),
}


def get_pinned_file(name: str, profile: Profile) -> PinnedFile:
    """Return the public file with the profile's checksum. Other contents never replace the pinned file in the cache."""
    mirrors: Mapping[Any, str] = profile.machine.mirrors
    checksums: Mapping[Any, str] = profile.experiment.data
    source = replace(PINNED[name], mirror=mirrors.get(name))
    return replace(source, sha256=checksums[name], subdirectory=checksums[name]) if name in checksums else source
