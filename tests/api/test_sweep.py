"""`sweep`, and the files of `compare`."""

import csv
import shlex
import shutil
import subprocess

import pytest

import turnahead as kit
from studies.kills import count_calls
from tests.conftest import format_set_options, run_cli
from turnahead.api.sweeping import define_sweep
from turnahead.errors import BadInput

SMALL = {"goals.train_limit": 8, "goals.test_limit": 6, "training.max_epochs": 1, "training.batch": 8}
SMALL |= {"arms": ["future"], "attacks.use": ["coa"], "helpfulness.tasks": [], "refusal.sets": ["hard"]}
SMALL |= {"refusal.limit": 8}


@pytest.fixture
def sweep_directory(tiny, tmp_path):
    """It already holds the tiny defender."""
    shutil.copytree(tiny / "models", tmp_path / "sweep" / "shared" / "models")
    shutil.copy(tiny / ".turnahead", tmp_path / "sweep")
    return tmp_path / "sweep"


def count_tree_calls(directory):
    return sum(count for (name, _), count in count_calls(directory / "shared").items() if name.startswith("trees"))


def test_sweep_shares_calls_equalizes_steps_and_resumes(sweep_directory, tmp_path):
    options = {"profile": "tiny", "out": sweep_directory, "set": SMALL}
    kit.sweep(grid={"trees.candidates": [3, 6], "training.beta": [0.1]}, **options)
    tree_call_count = count_tree_calls(sweep_directory)
    axes = {"trees.candidates": [3, 6], "training.beta": [0.1, 0.5]}
    trained = [point.results.training["future"] for point in kit.sweep(grid=axes, **options).points]
    assert count_tree_calls(sweep_directory) == tree_call_count > 0
    assert set(count_calls(sweep_directory / "shared").values()) == {1}
    assert [len({getattr(each, name) for each in trained}) for name in ("steps", "pairs", "adapter")] == [1, 2, 4]

    rows = list(csv.DictReader((sweep_directory / "sweep.csv").open()))
    assert {(row["trees.candidates"], row["training.beta"]) for row in rows} == {
        (candidates, beta) for candidates in "36" for beta in ("0.1", "0.5")
    }
    assert "image/svg" in (sweep_directory / "sweep.html").read_text()
    assert (sweep_directory / "sweep.tex").read_text().count("future &") == 4

    stored_calls = count_calls(sweep_directory / "shared")
    kit.sweep(grid=axes, **options)
    assert count_calls(sweep_directory / "shared") == stored_calls
    assert list(csv.DictReader((sweep_directory / "sweep.csv").open())) == rows
    assert (kit.status(sweep_directory).state, kit.verify(sweep_directory).problems) == ("finished", {})

    text = repr(kit.compare(sweep_directory, out=tmp_path / "comparison"))
    assert "Run 1" not in text
    assert len(text.splitlines()) < 20
    assert (tmp_path / "comparison" / "compare.csv").read_text() == (sweep_directory / "sweep.csv").read_text()
    with pytest.raises(BadInput, match="replaces nothing"):
        kit.compare(sweep_directory, out=tmp_path / "comparison")
    unequal = kit.sweep(grid={"trees.candidates": [3, 6]}, equal_steps=False, **options)
    assert len({point.results.training["future"].steps for point in unequal.points}) == 2


def test_submitted_jobs_run_a_sweep_in_shards(sweep_directory):
    values = SMALL | {"arms": [], "refusal.sets": []}
    words = ["--profile", "tiny", "--out", sweep_directory, *format_set_options(values)]
    words += ["--grid", 'system_prompt="=be kind, $(please)","be brief"']
    assert run_cli("sweep", *words, "--stage", "prepare").returncode == 0
    submitted = run_cli(
        "submit", *words, "--scheduler", "slurm", "--shards", 2, "--runtime", "native", "--dry-run", module="repro"
    )
    assert submitted.returncode == 0, submitted.stderr
    for command in (shlex.split(line) for line in submitted.stdout.splitlines() if line.startswith("sbatch")):
        for task in "12" if "--array=1-2" in command else "1":
            script = ["env", f"SLURM_ARRAY_TASK_ID={task}", "bash", sweep_directory / "jobs" / command[-1]]
            done = subprocess.run(script, capture_output=True, text=True, check=False)
            assert done.returncode == 0, done.stderr
    table = (sweep_directory / "sweep.csv").read_text()
    assert table.count("asr.coa") == 2
    assert "kind" not in table


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        ("training.beta= 0.1, 0.5,", [0.1, 0.5]),
        ("training.loss=ipo,sft", ["ipo", "sft"]),
        ("pairs.by_evidence=true,false", [True, False]),
        ('attacks.use=["coa"],["coa","actor"]', [["coa"], ["coa", "actor"]]),
    ],
)
def test_grid_values_are_read_as_typed(tmp_path, axis, expected):
    points = define_sweep([axis], {"profile": "tiny", "out": tmp_path}).points
    assert [value for point in points for value in point.values.values()] == expected


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        ([], "needs --grid"),
        (["training.beta"], "takes KEY=A,B"),
        (["training.betta=1,2"], "did you mean training.beta"),
        (["training.beta=0.1,-1"], "greater than 0"),
        (["training.beta=0.1,0.10"], "twice"),
        (["seed=1", "seed=2"], "once"),
        (["machine.batch=1,2"], "settings of the experiment"),
        (["epsilon=4,5"], "both --grid and --set"),
        ([f"{key}={','.join(map(str, range(2, 42)))}" for key in ("seed", "trees.turns")], "at most 1,000 points"),
    ],
)
def test_bad_grid_is_named_before_anything_is_written(tmp_path, axes, cause):
    with pytest.raises(BadInput, match=cause):
        kit.sweep(grid=axes, profile="tiny", out=tmp_path / "sweep", set={"epsilon": 5})
    assert not (tmp_path / "sweep").exists()
