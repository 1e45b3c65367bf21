"""`tiny` in 3 shards on the scheduler that this host submits to.

Usage: slurm|gridengine [--one-node] [options of `submit`]. --one-node starts a throw-away scheduler first.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from studies.common import ROOT, report_study
from studies.kills import read_metrics

if __name__ == "__main__":
    scheduler, *options = sys.argv[1:] or ["slurm"]
    if "--one-node" in options:
        options.remove("--one-node")
        script = Path(__file__).with_name("one-node.sh")
        os.execv(script, [script, scheduler, sys.executable, "-m", "studies.schedulers", scheduler, *options])
    whole, sharded = ROOT / "unsharded", ROOT / f"{scheduler}-sharded"
    shutil.rmtree(sharded, ignore_errors=True)
    runtime = options[options.index("--runtime") + 1] if "--runtime" in options else "apptainer"
    launcher, common = [sys.executable, "-m", "repro"], ["--profile", "tiny", "--runtime", runtime]
    subprocess.run([*launcher, "reproduce", *common, "--out", str(whole)], check=True, stdout=subprocess.DEVNULL)
    submit = ["submit", *common, "--out", str(sharded), "--scheduler", scheduler, "--shards", "3", *options]
    subprocess.run([*launcher, *submit], check=True)
    queue = ["squeue", "--me", "--noheader", "--format=%j"] if scheduler == "slurm" else ["qstat"]
    while "turnahead" in subprocess.run(queue, capture_output=True, text=True, check=True).stdout:
        time.sleep(2)
    same = (sharded / "results.json").exists() and read_metrics(sharded) == read_metrics(whole)
    continued = sum(len(path.read_text()) for path in sharded.glob("jobs/*.count.*"))
    report_study(scheduler, {"same metrics": same, "jobs continued after their time limit": continued}, same)
