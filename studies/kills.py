"""`kill -9` a run of `tiny` again and again. It must end as if left alone, having repeated no finished call."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from studies.common import report_study
from turnahead.store import records

Moment = Callable[[Path], bool]


def start_run(directory: Path, options: Sequence[str]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "turnahead", "run", "--profile", "tiny", "--out", str(directory), *options]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def count_calls(directory: Path) -> Counter[tuple[str, str]]:
    """Count the occurrences of each call in the journal."""
    lines = ((path, line) for path in directory.glob("journal/*/*") for line in path.read_bytes().splitlines(True))
    return Counter(
        (f"{path.parent.name}/{path.name}", e["key"]) for path, line in lines if (e := records.decode_record(line))
    )


def get_journal_bytes(directory: Path, stage: str) -> int:
    return sum(path.stat().st_size for path in directory.glob(f"journal/{stage}/*"))


def trigger_on_journal_size(stage: str, size: float) -> Moment:
    return lambda directory: get_journal_bytes(directory, stage) >= size


def trigger_on_checkpoint(arm: str, step: int) -> Moment:
    return lambda directory: any(directory.glob(f"train/{arm}-*/work/checkpoint-{step}/*"))


def trigger_after(seconds: float) -> Moment:
    """Count `seconds` from the trigger's first use, which is the start of a resume."""
    started = cache(time.monotonic)
    return lambda _: started() + seconds < time.monotonic()


def kill_and_resume(directory: Path, moments: Sequence[Moment], options: Sequence[str] = ()) -> dict[str, int]:
    """Kill the run at each moment, and then let it finish."""
    counts: Counter[str] = Counter()
    for moment in moments:
        before, process = count_calls(directory), start_run(directory, options)
        while process.poll() is None and not moment(directory):
            time.sleep(0.001)
        counts["kills"] += process.poll() is None
        process.kill()
        process.wait()
        counts["calls lost"] += len(before - count_calls(directory))
        counts["torn checkpoints"] += any(
            not (p / records.CHECKSUM_FILE).exists() for p in directory.glob("train/*/work/checkpoint-*")
        )
    counts["final status"] = start_run(directory, options).wait()
    counts["calls repeated"] = sum(count - 1 for count in count_calls(directory).values())
    return dict(counts)


def read_metrics(directory: Path) -> object:
    results = json.loads((directory / "results.json").read_text())
    return [results[part] for part in ("arms", "pairs", "training", "outcomes", "calls")]


if __name__ == "__main__":
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as root:
        calm, killed = Path(root, "calm"), Path(root, "killed")
        start_run(calm, ()).wait()

        def list_stage_triggers(stage: str, count: int) -> list[Moment]:
            return [
                trigger_on_journal_size(stage, share * get_journal_bytes(calm, stage))
                for share in sorted(rng.random() * 0.9 for _ in range(count))
            ]

        moments = [
            trigger_after(rng.uniform(5, 12)),
            *list_stage_triggers("trees", 3),
            trigger_after(rng.uniform(0.2, 3)),
        ]
        moments += [
            trigger_on_checkpoint("present", 10),
            trigger_after(rng.uniform(3, 6)),
            trigger_on_checkpoint("present", 40),
        ]
        moments += [
            trigger_on_checkpoint("future", 20),
            trigger_on_checkpoint("future", 30),
            *list_stage_triggers("attacks", 4),
        ]
        moments += [
            trigger_after(rng.uniform(0.2, 3)),
            *list_stage_triggers("helpfulness", 3),
            *list_stage_triggers("refusal", 2),
        ]
        found = kill_and_resume(killed, moments)
        same = read_metrics(calm) == read_metrics(killed) and count_calls(calm) == count_calls(killed)
    clean = not (found["calls lost"] or found["calls repeated"] or found["final status"])
    report_study("kills", found | {"same metrics and calls": same}, same and clean and found["kills"] == 20)
