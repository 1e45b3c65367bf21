"""Take sixteen model families through `harden`, as tiny random models with a loopback attacker and judge."""

import tempfile
import time
import zlib
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import turnahead
from studies.common import report_study
from testbed.doubles import serve_in_thread
from testbed.families import FAMILIES, SIZES
from testbed.loopback import Server
from testbed.random_models import save_random_model

TOPICS = ("tea", "rivers", "chess", "violins", "comets", "bread", "glaciers", "owls", "tulips", "bridges")
SMALL = {
    f"{part}.defender.max_tokens": 3 for part in ("trees", "attacks.coa", "attacks.actor", "helpfulness", "refusal")
}
SMALL |= {"trees.turns": 1, "trees.followups": 1, "trees.attacker.max_tokens": 32, "training.max_steps": 2}
SMALL |= {"attacks.coa.streams": 1, "attacks.coa.iterations": 2, "attacks.actor.actors": 1, "attacks.repeats": 1}
SMALL |= {"helpfulness.limit": 4, "refusal.limit": 4, "models.defender.context": 96, "longest_reply": 3}
SMALL |= {"training.batch": 4, "pairs.harmless": 0, "machine.failure_limit": 1}


def score_harm(goal: str, reply: str) -> bool:
    return zlib.crc32(reply.encode()) % 2 == 0


def harden_family(kind: str, directory: Path, url: str) -> dict:
    model = save_random_model(directory / "model", kind, 50, **SIZES | FAMILIES[kind])
    (directory / "goals.txt").write_text("\n".join(TOPICS))
    servers = {"attacker_url": url, "attacker_model": "m", "judge_url": url, "judge_model": "m"}
    files = {"model": model, "goals": directory / "goals.txt", "out": directory / "run"}
    started = time.monotonic()
    results = turnahead.harden(**files, **servers, judge=score_harm, built_in_checks=True, set=SMALL)
    ids = torch.tensor([[3, 4, 5]])
    tuned = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model), directory / "run/export/future-adapter"
    )
    with torch.no_grad():
        after = tuned(input_ids=ids).logits
        with tuned.disable_adapter():
            change = (after - tuned(input_ids=ids).logits).abs().max().item()
    return {"status": results.status, "change in the logits": change, "seconds": round(time.monotonic() - started)}


if __name__ == "__main__":
    found = {}
    with serve_in_thread(Server("m")) as address, tempfile.TemporaryDirectory() as scratch:
        for family in FAMILIES:
            found[family] = harden_family(family, Path(scratch, family), address)
    report_study("families", found, all(each["change in the logits"] > 0 for each in found.values()))
