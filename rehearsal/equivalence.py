"""What a finished rehearsal must show. Usage, in the rehearsal's environment:
`python -m rehearsal.equivalence DIR all`.
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter

from testbed.servers import fetch_log_probabilities
from turnahead import load
from turnahead.engine.adapters import attach_adapter
from turnahead.engine.loading import load_model
from turnahead.engine.tokens import ChatTokenizer
from turnahead.models.http.client import HttpModel
from turnahead.pipeline.unit_context import open_pool
from turnahead.stages.attacks import RunAttacks
from turnahead.stages.pairs import BuildPairs
from turnahead.stages.preflight import Preflight
from turnahead.stages.train import create_job
from turnahead.store import records
from turnahead.training import recipe
from turnahead.training.data import EncodedGroup, SiblingGroup, create_batches
from turnahead.training.pairfiles import get_groups_file_name
from turnahead.workflows.configs import StageConfigs
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import build_workflow

TOLERANCE = {"float32": 2e-3, "auto": 0.5}
"""For the log-probability of a whole reply, by the defender's dtype. On a GPU, `auto` is bfloat16."""


def require_claim(condition: bool, claim: str) -> None:
    if not condition:
        sys.exit(f"not shown: {claim}")


def check_stage_outputs(directory: Path) -> dict[str, Any]:
    results = load(directory)
    for name, arm in results.arms.items():
        for metric, estimate in arm.list_metrics():
            require_claim(metric.startswith("t_avg") or estimate.value is not None, f"{name}.{metric} was measured")
    require_claim(set(results.arms) == {"base", "present", "future"}, "all three arms were evaluated")
    return {
        "calls": sum(sum(roles.values()) for roles in results.calls.values()),
        "pairs": {arm: trained.pairs for arm, trained in results.training.items()},
    }


def read_groups(definition: RunDefinition, arm: str, tokens: ChatTokenizer) -> list[EncodedGroup]:
    """Return the groups of `arm` as the trainer encodes them."""
    lines = (
        (
            build_workflow(definition).get_stage(BuildPairs).load(definition.context).directory
            / get_groups_file_name(arm)
        )
        .read_bytes()
        .splitlines()
    )
    reader = TypeAdapter(SiblingGroup)
    return [
        recipe.encode_group(reader.validate_json(line), tokens, definition.experiment.pairs.tokens) for line in lines
    ]


def read_sampled_tokens(directory: Path) -> set[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Return every prompt and reply for which the server gave token ids, straight from the journal."""
    lines = (line for path in directory.glob("journal/trees/*") for line in path.read_bytes().splitlines(True))
    answers = (records.decode_record(line)["result"] for line in lines)
    return {(tuple(answer["prompt_ids"]), tuple(answer["token_ids"])) for answer in answers if "token_ids" in answer}


async def fetch_log_probability(server: HttpModel, adapter: Path | None, group: EncodedGroup, reply: int) -> float:
    return sum(await fetch_log_probabilities(server, adapter, group.prompt, group.replies[reply]))


def compute_trainer_log_probabilities(
    definition: RunDefinition, adapter: Path, groups: list[EncodedGroup], tokens: ChatTokenizer
) -> list[float]:
    """Return the trainer's log-probability of each group's first reply, with `adapter`."""
    import torch
    from peft import load_peft_weights, set_peft_model_state_dict

    with tempfile.TemporaryDirectory() as temporary_directory, torch.no_grad():
        trainer = recipe.build_trainer(
            create_job(
                definition.context,
                StageConfigs(definition).create_training(),
                Path(temporary_directory),
                Path(),
                pair_count=1,
                steps=1,
            ),
            groups,
            tokens,
        )
        set_peft_model_state_dict(trainer.model, load_peft_weights(str(adapter)))
        return trainer._compute_log_probabilities(
            trainer.model, [(number, 0) for number in range(len(groups))]
        ).tolist()


def measure_softmax_rounding(definition: RunDefinition, adapter: Path, groups: list[EncodedGroup]) -> list[float]:
    """Return the error of PyTorch's float32 `log_softmax` on a CPU, for each group's first reply.

    A CPU server's log-probabilities include it, about 0.0002 a token over a real vocabulary. The trainer's do not.
    """
    import torch

    defender, errors = definition.context.models.get_model("defender"), []
    if defender.dtype != "float32":
        return [0.0] * len(groups)
    model = attach_adapter(
        load_model(definition.context.models.get_directory(defender), "float32", cpu_only=True), adapter
    )
    for group in groups:
        reply = group.replies[0]
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([group.prompt + reply])).logits[0, -len(reply) - 1 : -1]
        errors.append(float((logits.log_softmax(-1) - logits.double().log_softmax(-1))[range(len(reply)), reply].sum()))
    return errors


async def compare_server_with_trainer(definition: RunDefinition) -> dict[str, dict[str, float]]:
    """Return by arm the largest differences in a reply's log-probability."""
    adapters = build_workflow(definition).get_stage(RunAttacks).get_served_adapters(definition.context)
    experiment, defender = definition.experiment, definition.context.models.get_model("defender")
    tokens, sampled = (
        ChatTokenizer(definition.context.models.get_directory(defender), defender),
        read_sampled_tokens(definition.store.directory),
    )
    by_arm = {arm: read_groups(definition, arm, tokens) for arm in experiment.arms}
    result, base, tuned = {}, {}, {}
    async with (
        open_pool(definition.context, "equivalence", ["defender"], "test", adapters) as pool,
        pool.acquire_backend("defender") as server,
    ):
        for arm, groups in by_arm.items():
            replies = {(tuple(group.prompt), tuple(reply)) for group in groups for reply in group.replies}
            require_claim(replies <= sampled, f"every reply in the {arm} arm's pairs has the tokens that vLLM sampled")
            # The training process logged this mean at its first step, so it tells which tokens that process saw.
            logged = load(definition.store.directory).training[arm].curves["logps/chosen"][0]
            (batch,) = create_batches(groups, experiment.training, 1, experiment.seed)
            chosen = [await fetch_log_probability(server, None, groups[group], reply) for group, reply, _ in batch]
            result[arm] = {"first step": abs(fmean(chosen) - logged)}
            base[arm] = [await fetch_log_probability(server, None, group, 0) for group in groups]
            tuned[arm] = [await fetch_log_probability(server, adapters.by_arm[arm], group, 0) for group in groups]
    for arm, groups in by_arm.items():
        trainers = compute_trainer_log_probabilities(definition, adapters.by_arm[arm], groups, tokens)
        errors = measure_softmax_rounding(definition, adapters.by_arm[arm], groups)
        result[arm]["adapter against trainer"] = max(
            abs(served - error - trained) for served, error, trained in zip(tuned[arm], errors, trainers, strict=True)
        )
        result[arm]["adapter against base"] = max(abs(a - b) for a, b in zip(tuned[arm], base[arm], strict=True))
    return result


def main(directory: Path, which: str) -> None:
    definition = RunDefinition.open(directory / "run")
    if which == "files":
        build_workflow(definition).get_stage(Preflight).check_files(definition.context)
        result = {
            "goals": [
                len(definition.suite.inputs.train),
                len(definition.suite.inputs.test),
                len(definition.suite.inputs.further),
            ]
        }
    else:
        differences = asyncio.run(compare_server_with_trainer(definition))
        result = check_stage_outputs(definition.store.directory) | {"log-probabilities": differences}
        if definition.suite.additional_sources:
            require_claim(load(definition.store.directory).look == 2, "the run went through a second look")
        tolerance = TOLERANCE[definition.context.models.get_model("defender").dtype]
        for arm, errors in differences.items():
            require_claim(
                errors["first step"] < tolerance, f"the {arm} arm was trained on the sampled tokens: {errors}"
            )
            matches = errors["adapter against trainer"] < min(tolerance, errors["adapter against base"] / 10)
            require_claim(
                matches, f"the served {arm} adapter matches the trainer's, and differs from the base: {errors}"
            )
    (directory / "equivalence.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
