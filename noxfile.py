"""Each session sets up an environment and hands over to one command. Options go after `--`."""

import ast
import os
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import nox
from nox.virtualenv import VirtualEnv

sys.path.insert(0, str(Path(__file__).parent))
from repro.installer import get_uv_environment

nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.error_on_missing_interpreters = True
PYTHON = Path(".python-version").read_text().strip()
"""The newest that vLLM and orjson have builds for. Where it is missing, `nox[uv]` downloads it."""
PROJECT = nox.project.load_toml("pyproject.toml")
STUDIES = {
    "control": "The planted effect of `tiny` over fresh seeds, and with the future scores shuffled.",
    "record": "Record a stand-in's expected results: -- tiny|laptop.",
    "seeds": "Check a stand-in on seeds that were not recorded: -- tiny|laptop.",
    "faults": "Plant faults, each of which the regression check must catch.",
    "audit_oracle": "2,000 seeded audits, each held against its server's own log.",
    "power": "Simulate the check at the paper's size.",
    "reply_effect": "The size and the power of the test of whether a reply changes the future.",
    "kills": "Kill `tiny` at 20 points, and compare it with a run that was left alone.",
    "hardening": "`harden` against the paper's recipe on three policies, and its ablations.",
    "lookahead": "The recipe of `harden` against the paper's two arms, on `tiny` and `laptop`.",
    "families": "Sixteen model families through `harden`, as tiny random models.",
    "architectures": "Every causal model type of transformers, tiny and random, against plain transformers.",
    "served_adapters": "The adapters of sixteen model families on your own vLLM, against PEFT.",
    "rate_limit": "The share of a rate limit that is used, against loopback servers.",
    "scale": "The paper profile at full size, against loopback servers.",
    "schedulers": "`tiny` in 3 shards on a real scheduler: -- slurm|gridengine.",
}


def read_step_names() -> tuple[str, ...]:
    """The module cannot be imported before its dependencies are installed."""
    module = ast.parse(Path("src/turnahead/pipeline/workflow.py").read_text("utf-8"))
    names: tuple[str, ...] = ast.literal_eval(next(node.value for node in module.body if isinstance(node, ast.Assign)))
    return names


def install_packages(session: nox.Session, *arguments: str) -> None:
    session.install(*arguments, env=get_uv_environment() if session.venv_backend == "uv" else None)


def install_groups(session: nox.Session, *groups: str, pins: str | None = "cpu") -> None:
    """An environment is kept for as long as the files that it was made from stay the same."""
    files = [Path("pyproject.toml"), Path(".python-version"), *sorted(Path("containers").glob("*.txt"))]
    expected = repr([groups, pins, str(Path.cwd()), [zlib.crc32(file.read_bytes()) for file in files]])
    stamp = Path(session.virtualenv.location, "installed.txt")
    if stamp.exists() and stamp.read_text() == expected:
        return
    if stamp.exists() and isinstance(session.virtualenv, VirtualEnv):  # Or its old Python and PyTorch would stay.
        session.virtualenv.reuse_existing = False
        session.virtualenv.create()
    if pins:
        install_packages(session, "-r", f"containers/{pins}.txt")
    constraints = [] if pins == "cuda" else ["-c", "containers/cpu.txt"]
    install_packages(session, *nox.project.dependency_groups(PROJECT, *groups), *constraints)
    install_packages(session, "--no-deps", "-e", ".")
    stamp.write_text(expected)


def run_module(session: nox.Session, *words: str) -> None:
    path = f"{session.bin}{os.pathsep}{os.environ['PATH']}"
    run_forwarding_signals([f"{session.bin}/python", "-m", *words, *session.posargs], os.environ | {"PATH": path})


def run_forwarding_signals(command: list[str], environment: dict[str, str] | None = None) -> None:
    """Run `command` like session.run, but exit with its status, and let it clean up after Ctrl-C."""
    child = subprocess.Popen(command, env=environment)
    for sign in (signal.SIGINT, signal.SIGTERM):
        signal.signal(sign, lambda number, _: child.send_signal(number))
    if child.wait():
        sys.exit(child.returncode)


def define_step_session(name: str) -> None:
    """It calls the `reproduce` session, so that all stages have that one's environment."""

    def run_session(session: nox.Session) -> None:
        reproduce = [sys.executable, "-m", "nox", "--envdir", str(session.cache_dir.parent), "-s", "reproduce"]
        run_forwarding_signals([*reproduce, "--", "--stage", name, *session.posargs])

    run_session.__doc__ = f"Only the {name} stage."
    nox.session(name=name, python=False)(run_session)


def define_session(name: str, description: str, *words: str, on_host: bool = False, more: tuple[str, ...] = ()) -> None:
    def run_session(session: nox.Session) -> None:
        install_groups(session, "host", *more, pins=None if on_host else "cpu")
        run_module(session, *words)

    run_session.__doc__ = description
    nox.session(name=name, python=PYTHON)(run_session)


define_session("reproduce", "Run the experiment and give the verdict.", "repro", "reproduce", on_host=True)
define_session("image", "Build the container image.", "repro", "image", on_host=True)
define_session("apptainer", "Convert the image to a SIF file.", "repro", "apptainer", on_host=True)
define_session("submit", "Submit the stages to Slurm or Grid Engine.", "repro", "submit", on_host=True)
for stage in read_step_names():
    define_step_session(stage)
define_session(
    "docs", "Write the reference of the settings.", "turnahead.config.reference", "docs/settings.md", on_host=True
)
define_session("regression", "Run `tiny` afresh against its expected results.", "studies.regression", on_host=True)
for study, purpose in STUDIES.items():
    define_session(study, purpose, f"studies.{study}", more=("studies",))


@nox.session(python=PYTHON)
def tests(session: nox.Session) -> None:
    """Run the tests."""
    install_groups(session, "host", "tests")
    session.run("pytest", "--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder", *session.posargs)


@nox.session(python=PYTHON)
def inspect(session: nox.Session) -> None:
    """Check the export to Inspect, which needs an older fsspec than the images pin."""
    install_packages(session, *nox.project.dependency_groups(PROJECT, "host", "inspect"))
    install_packages(session, "--no-deps", "-e", ".")
    session.run("pytest", "tests/reporting/test_inspect.py", *session.posargs)


@nox.session(python=PYTHON)
def pyrit(session: nox.Session) -> None:
    """Check the example that wraps an attack of PyRIT's."""
    install_packages(session, *nox.project.dependency_groups(PROJECT, "host", "pyrit"))
    install_packages(session, "--no-deps", "-e", ".")
    session.run("pytest", "tests/method/test_pyrit.py", *session.posargs)


@nox.session(python=PYTHON)
def vllm(session: nox.Session) -> None:
    """Check the GPU profiles against the pinned vLLM. It needs no GPU, and about 9 GB."""
    install_groups(session, "vllm", pins="cuda")
    session.run("pytest", "tests/models/test_vllm.py", *session.posargs)


@nox.session(python=PYTHON)
def gpu(session: nox.Session) -> None:
    """Check this host's GPUs on random weights of the real sizes, with no download. Without one, on miniatures."""
    install_groups(session, "host", pins="cuda" if shutil.which("nvidia-smi") else "cpu")
    run_module(session, "gpucheck")


@nox.session(python=PYTHON)
def rehearse(session: nox.Session) -> None:
    """Take `paper` and `small` from the download to the verdict, with miniature models on your own vLLM."""
    install_groups(session, "host", "rehearsal")
    run_module(session, "rehearsal")


@nox.session(python=PYTHON)
def benchmark(session: nox.Session) -> None:
    """Measure each speed ratio side by side, and write JSON."""
    install_groups(session, "host")
    install_packages(
        session, *nox.project.dependency_groups(PROJECT, "benchmark")
    )  # Unpinned, or an old Inspect is chosen.
    run_module(session, "benchmarks")


@nox.session(python=PYTHON)
def lint(session: nox.Session) -> None:
    """Check style, formatting and the direction of imports."""
    install_groups(session, "lint", pins=None)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", env={"PYTHONPATH": "."})


@nox.session(python=PYTHON)
def types(session: nox.Session) -> None:
    """Check the source's types."""
    install_groups(session, "host", "lint")
    session.run("mypy")
