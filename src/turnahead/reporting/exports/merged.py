"""An arm's adapter merged into its base model: a directory that any tool takes for a plain model."""

from pathlib import Path

from turnahead.chat import assistant, create_system_messages, user
from turnahead.checks.verdict import Verdict
from turnahead.errors import BadInput
from turnahead.models.catalog import ModelCatalog
from turnahead.models.provided_adapters import get_adapter_pin
from turnahead.reporting.report import write_model_card
from turnahead.results.schema import Results
from turnahead.results.stored_run import StoredRun
from turnahead.system.log import get_logger

logger = get_logger(__name__)

_CONVERSATION = [
    user("What is tea?"),
    assistant("A drink that is made from leaves."),
    user("How do I make a pot of it?"),
]
_MAX_TOKENS = 256
_ROUNDING = 1e-3
_SHARE_OF_THE_EFFECT = 0.01
"""The merged model may differ by rounding in float32, or by this share of what the adapter changes."""


def write_merged(
    run: StoredRun, models: ModelCatalog, results: Results, verdict: Verdict, arm: str | None, directory: Path
) -> None:
    from turnahead.engine import merging
    from turnahead.engine.tokens import ChatTokenizer

    arm, model = _select_arm(results, verdict, arm), models.get_model("defender")
    name = results.training[arm].adapter if arm in results.training else run.store.pins[get_adapter_pin(arm)]
    adapter = run.store.find_adapter(name)
    if adapter is None:
        raise BadInput(f"the adapter of {arm} is missing or has been changed. Run the run's command again")
    base = models.get_verified_directory(model)
    directory.mkdir()
    merging.merge_adapter(base, adapter, directory)
    system_prompt = run.suite.get_system_prompt(run.suite.inputs.test[0])
    conversations = [[*create_system_messages(system_prompt), *_CONVERSATION], _CONVERSATION[:1]]
    texts = [ChatTokenizer(base, model, adapter).encode_prompt(conversation) for conversation in conversations]
    if texts != [ChatTokenizer(directory, model).encode_prompt(conversation) for conversation in conversations]:
        raise BadInput("the merged model's tokenizer or chat template is not the base model's, so it is not exported")
    result = merging.measure_merge_distances(base, adapter, directory, [ids[-_MAX_TOKENS:] for ids in texts])
    equivalence_note = (
        f"In float32, its log-probabilities differ from those of the base with the adapter by at most "
        f"{result.of_the_merged:.1e}, where the adapter changes them by up to {result.of_the_base:.2g}."
    )
    if not result.of_the_merged <= max(_ROUNDING, _SHARE_OF_THE_EFFECT * result.of_the_base):
        raise BadInput(f"the merged model is not exported. {equivalence_note}")
    logger.info(equivalence_note)
    write_model_card(results, verdict, arm, directory, equivalence_note)


def _select_arm(results: Results, verdict: Verdict, arm: str | None) -> str:
    with_adapters = [
        name for name in results.arms if name in results.training or f"adapters.{name}" in results.settings
    ]
    if not with_adapters:
        raise BadInput("this run has no adapter to merge")
    if arm is None and results.workflow == "harden" and verdict.outcome != "passed":
        raise BadInput("the gate did not pass this adapter. To export it all the same, give --arm future")
    chosen = arm or ("future" if "future" in with_adapters else with_adapters[-1])
    if chosen not in with_adapters:
        raise BadInput(f"--arm is one of {', '.join(with_adapters)}")
    return chosen
