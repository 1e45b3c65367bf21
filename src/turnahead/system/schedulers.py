"""The states of submitted jobs, from Slurm or Grid Engine."""

import shutil
import subprocess
from collections.abc import Collection

SUBMITTED_FILE = "jobs/submitted.json"
"""In a run directory: the scheduler, and the name of each job by its id."""
_TIMEOUT_SECONDS = 30
_GRID_ENGINE_STATES = {"qw": "pending", "hqw": "pending", "r": "running", "Rr": "running", "Eqw": "error"}


def read_job_states(scheduler: str, job_ids: Collection[str]) -> dict[str, str] | None:
    """Return the states of each job that is still in the queue, or None if the scheduler does not answer here."""
    # Asked for a job that has left the queue, squeue fails. So all of the user's jobs are listed.
    command = ["squeue", "--me", "--noheader", "--format=%F %T"] if scheduler == "slurm" else ["qstat"]
    if not shutil.which(command[0]):
        return None
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_TIMEOUT_SECONDS).stdout
    except subprocess.SubprocessError:
        return None
    states: dict[str, set[str]] = {}
    for job_id, *fields in filter(None, map(str.split, output.splitlines())):
        if job_id in job_ids:
            state = fields[0].lower() if scheduler == "slurm" else _GRID_ENGINE_STATES.get(fields[3], fields[3])
            states.setdefault(job_id, set()).add(state)
    return {job_id: " and ".join(sorted(each)) for job_id, each in states.items()}
