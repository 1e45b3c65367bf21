"""The job scripts, run by a real shell. `nox -s schedulers` runs them on real schedulers."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from repro import cluster
from repro.launch import CHECKOUT
from tests.conftest import run_cli
from turnahead.config import profiles
from turnahead.errors import BadInput


def create_site(scheduler, hours=None):
    return cluster.load_site(None, {"scheduler": scheduler, "hours": hours}, [], None)


def run_job(tmp_path, monkeypatch, program, out, hours=1):
    (tmp_path / "python").write_text(f"#!{sys.executable}\nimport sys, time\n{program}\n")
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr(cluster.sys, "executable", str(tmp_path / "python"))
    (job,) = cluster.write_jobs(create_site("gridengine", hours), out, {"trees": 3}, ["--out", str(out)])
    return subprocess.run(
        ["bash", job.script], env=os.environ | {"SGE_TASK_ID": "2"}, capture_output=True, text=True, check=False
    )


def test_path_stays_text_and_the_status_is_passed_on(tmp_path, monkeypatch):
    out = tmp_path / "a'; echo hacked; $(echo x) `id`\n#$ -q other"
    done = run_job(tmp_path, monkeypatch, "print(sys.argv[4:]); sys.exit(4)", out)
    assert (done.returncode, done.stdout.strip()) == (4, str(["--out", str(out), "--stage", "trees", "--shard", "2/3"]))


def test_job_requeues_before_its_time_limit(tmp_path, monkeypatch):
    assert run_job(tmp_path, monkeypatch, "time.sleep(60)", tmp_path / "run", hours=5 / 3600).returncode == 99


def test_tsubame_preset_builds_its_commands(tmp_path):
    with pytest.raises(BadInput, match="needs --group"):
        cluster.load_site("tsubame4", {"scheduler": None}, [], None)
    tsubame = cluster.load_site("tsubame4", {"scheduler": None}, [], "tga-x")
    trees, train = cluster.write_jobs(tsubame, tmp_path, {"trees": 4, "train": 0}, [])
    first, second = (" ".join(cluster.build_submit_command(tsubame, *job)) for job in ((trees, None), (train, "17")))
    assert first.startswith("qsub -g tga-x -l node_f=1")
    assert all(part in first for part in ("h_rt=24:00:00", "-t 1-4"))
    assert "-hold_jid 17" in second
    assert " -t " not in second


def build_slurm_command(tmp_path, profile, *options):
    slurm = cluster.load_site(None, {"scheduler": "slurm"}, options, "lab")
    slurm = cluster.add_resource_requests(slurm, profiles.load_profile(profile).machine)
    (trees,) = cluster.write_jobs(slurm, tmp_path, {"trees": 4}, [])
    return cluster.build_submit_command(slurm, trees, "17")


def test_slurm_job_asks_for_what_its_profile_needs(tmp_path):
    command = build_slurm_command(tmp_path, "paper")
    assert {"--cpus-per-gpu=8", "--mem-per-gpu=61440M", "--gres=gpu:1", "--array=1-4", "--dependency=afterok:17"} < {
        *command
    }
    assert command[-3:] == ["--account", "lab", "trees.sh"]
    assert not [word for word in build_slurm_command(tmp_path, "tiny") if "gpu" in word]


def test_user_resource_requests_replace_the_defaults(tmp_path):
    own = ["--gpus-per-node=4", "--mem-per-gpu=90G", "--cpus-per-gpu=12"]
    assert [word for word in build_slurm_command(tmp_path, "paper", *own) if re.search("gpu|mem|cpu", word)] == own


def test_cores_and_memory_grow_with_the_gpus_that_the_user_asks_for(tmp_path):
    command = build_slurm_command(tmp_path, "paper", "--gpus-per-node=4")
    requests = [word for word in command if re.search("gpu|mem|cpu", word)]
    assert requests == ["--cpus-per-gpu=8", "--mem-per-gpu=61440M", "--gpus-per-node=4"]


def test_submitted_jobs_take_a_run_to_its_results(stored, tmp_path, monkeypatch):
    """The mock sbatch runs each job at once, in every one of its array's tasks."""
    (tmp_path / "sbatch").write_text(
        f'#!/bin/bash\necho "$*" >> {tmp_path}/submitted\n[[ "$*" =~ --array=1-([0-9]+) ]]\n'
        'for task in $(seq "${BASH_REMATCH[1]:-1}"); do SLURM_ARRAY_TASK_ID=$task bash "${@: -1}" >&2; done\n'
        f"wc -l < {tmp_path}/submitted\n"
    )
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    expected = json.loads((stored / "results.json").read_text())
    for name in ("attacks", "refusal", "pairs"):
        shutil.rmtree(stored / name)
    (stored / "results.json").unlink()
    options = ["--profile", "tiny", "--pilot", 4, "--out", stored, "--shards", 2, "--runtime", "native"]
    done = run_cli("submit", *options, module="repro", cwd=CHECKOUT)
    assert done.returncode == 0, done.stderr
    submitted = (tmp_path / "submitted").read_text().splitlines()
    assert all(f"--dependency=afterok:{job_id} " in line for job_id, line in enumerate(submitted[1:], 1))
    assert [line.split()[-1] for line in submitted if "--array=1-2" in line] == [
        f"{stage}.sh" for stage in ("trees", "attacks", "helpfulness", "refusal")
    ]
    actual = json.loads((stored / "results.json").read_text())
    assert actual["pairs"] == expected["pairs"]
    assert (
        actual["arms"]["future"]["attacks"]["coa"]["outcomes"]
        == expected["arms"]["future"]["attacks"]["coa"]["outcomes"]
    )
