"""`export`: a run in a form that other tools read."""

import shutil
import tempfile
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from turnahead.api.options import FileName
from turnahead.api.run_results import RunResults, load
from turnahead.errors import BadInput
from turnahead.method.arms import has_seed_suffix
from turnahead.reporting.exports.junit import format_junit
from turnahead.reporting.exports.latex import format_latex
from turnahead.reporting.exports.merged import write_merged
from turnahead.reporting.exports.rewards import write_rewards
from turnahead.reporting.exports.transcripts import write_transcripts
from turnahead.reporting.report import build_export_tables, describe_models, get_title
from turnahead.store import records
from turnahead.system import state
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import read_stored_run

_DIRECTORIES = ("inspect", "merged")
_KINDS = ("transcripts", "pairs", "rewards", "latex", "junit", *_DIRECTORIES)
_JSON_LINES = ("transcripts", "pairs", "rewards")
_PRIVATE = (*_JSON_LINES, "inspect")


def export(directory: FileName, *, as_: str, to: FileName, arm: str | None = None) -> Path:
    """`as_` is one of the kinds of `turnahead export --as`. `to` appears only whole, and replaces nothing."""
    target = Path(to).absolute()
    _validate_options(as_, target, arm)
    results = load(directory)
    target.parent.mkdir(parents=True, exist_ok=True)
    with state.restore_on_exit(), tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as temporary_directory:
        made = Path(temporary_directory, target.name)
        _write_export(as_, results, arm, made)
        if as_ in _PRIVATE:
            made.chmod(0o700 if made.is_dir() else 0o600)
        elif as_ == "merged":  # safetensors makes its files private, and a server may run as another user.
            for file in made.iterdir():
                file.chmod((made / "config.json").stat().st_mode)
        made.replace(target)
    return target


def _validate_options(kind: str, target: Path, arm: str | None) -> None:
    if kind not in _KINDS:
        raise BadInput(f"--as is one of {', '.join(_KINDS)}")
    if arm and kind not in ("merged", "pairs"):
        raise BadInput("--arm goes with --as merged or --as pairs")
    if kind in _JSON_LINES and target.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise BadInput(f"{kind} are written as JSON Lines: give --to a name that ends in .jsonl")
    if kind == "inspect" and not find_spec("inspect_ai"):
        raise BadInput('this needs the extra "inspect": pip install inspect-ai')
    if target.is_symlink() or (target.exists() and not (target.is_file() or target.is_dir())):
        raise BadInput(f"{target} is a link, a pipe or a device, and export replaces nothing. Give --to a new name")
    if target.is_dir() and kind not in _DIRECTORIES:
        raise BadInput(f"{target} is a directory: give --to the name of a new file")
    if target.exists() and (
        any(target.iterdir()) if target.is_dir() else kind in _DIRECTORIES or target.stat().st_size
    ):
        raise BadInput(f"{target} exists, and export replaces nothing. Give --to a new name")


def _write_export(kind: str, results: RunResults, arm: str | None, path: Path) -> None:
    if kind == "latex":
        path.write_text(format_latex(build_export_tables(results, results.verdict), describe_models(results)), "utf-8")
        return
    if kind == "junit":
        path.write_bytes(format_junit(results.verdict, get_title(results)))
        return
    if kind == "pairs":
        shutil.copyfile(_find_pairs(results, arm), path)
        return
    definition = RunDefinition.open(results.folder)
    run = read_stored_run(definition)
    if kind == "merged":
        write_merged(run, definition.context.models, results, results.verdict, arm, path)
    elif kind == "rewards":
        write_rewards(run, path)
    elif kind == "transcripts":
        write_transcripts(run, path)
    else:
        from turnahead.reporting.exports.inspect_logs import write_logs

        write_logs(chain.from_iterable(run.read_transcripts()), results, path)


def _find_pairs(results: RunResults, arm: str | None) -> Path:
    """Return the file of an arm's pairs in TRL's conversational format."""
    if results.settings.get("pilot"):
        raise BadInput("a pilot's pairs are not exported: run the command without --pilot")
    arms = [name for name in results.training if not has_seed_suffix(name)]
    if not arms:
        raise BadInput("this run trained no arm, so it has no pairs")
    chosen = arm or ("future" if "future" in arms else arms[-1])
    if chosen not in arms:
        raise BadInput(f"--arm is one of {', '.join(arms)}")
    path = (results.folder / "export" / f"{chosen}-pairs.jsonl").resolve()
    is_sealed = path.with_name(records.CHECKSUM_FILE).exists()
    if not path.is_file() or (is_sealed and not records.read_checksums(path.parent)):
        raise BadInput(f"the pairs of {chosen} are missing or have been changed. Run the run's command again")
    return path
