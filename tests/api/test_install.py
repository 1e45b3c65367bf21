"""The package as users install it, away from the checkout. Its dependencies are taken from this environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from repro.launch import CHECKOUT
from studies.kills import read_metrics


def run_command(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_turnahead_runs_tiny(source, tiny, planted, tmp_path):
    if source == "wheel":
        run_command(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", CHECKOUT)
        (package,) = (tmp_path / "dist").glob("*.whl")
        shutil.rmtree(planted)  # From nothing, which also shows that a seed's results repeat.
    elif (CHECKOUT / ".git").exists():
        package = f"git+{CHECKOUT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    site = run_command(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    with open(f"{site}/dependencies.pth", "w") as file:  # noqa: PTH123
        file.write(sysconfig.get_path("purelib"))
    options = {"cwd": tmp_path, "env": {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}}
    run_command(
        python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", package, **options
    )
    assert run_command(
        python, "-c", "import turnahead; print(turnahead.get_bundled_path('expected_results'))", **options
    ).startswith(site)
    assert "The stand-in passed" in run_command(
        python.with_name("turnahead"), "run", "--profile", "tiny", "--out", planted, **options
    )
    assert read_metrics(planted) == read_metrics(tiny)
