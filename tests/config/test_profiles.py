import pytest

from repro.launch import CHECKOUT
from tests.conftest import run_cli
from turnahead.config import profiles, settings
from turnahead.config.base import Settings
from turnahead.config.reference import format_reference
from turnahead.digests import Position, digest
from turnahead.errors import BadInput
from turnahead.workflows.definition import RunDefinition


def test_paper_profile_is_as_published():
    e = profiles.load_profile("paper").experiment
    assert (e.trees.turns, e.trees.candidates, e.trees.followups, e.epsilon) == (5, 10, 10, 5)
    t = e.training
    assert (t.learning_rate, t.beta, t.batch, t.max_epochs, t.max_steps) == (1e-5, 0.1, 32, 5, 1600)
    assert (t.likelihood, t.batching, e.pairs.harmless) == (0, "shuffled", 0)
    assert (e.attacks.coa.streams, e.attacks.coa.iterations, e.attacks.actor.actors, e.attacks.actor.queries) == (
        3,
        10,
        3,
        5,
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("trees.candidate=4", r"trees.candidate: unknown key \(did you mean trees.candidates"),
        ("trees.candidates=1", "Z must be at least 2"),
        ("epsilon=1", "ε must be from 2 to 5"),
        ("epsilon=6", "ε must be from 2 to 5"),
        ("training.beta=nan", "training.beta"),
        ("seed", "key=value"),
        ("machine.endpoints.judge.url=localhost:8000", "expected an address"),
        ("models.defender.name=scripted", "cannot be scripted"),
        ("game=chess", "there is no game 'chess'"),
        ('arms=["futrue"]', "arms: futrue is not built in"),
        ('arms=["future", "future"]', "arms names future twice"),
        ('helpfulness.tasks=["hard"]', "helpfulness.tasks: hard is not built in"),
        ('attacks.use=["no_such_module:Attack"]', "cannot import it: ModuleNotFoundError"),
    ],
)
def test_invalid_profile_names_its_cause(change, cause, tmp_path):
    with pytest.raises(BadInput, match=cause):
        RunDefinition.create(profiles.load_profile("tiny", [change]), tmp_path)


def test_invalid_profile_is_status_2_and_touches_nothing(tmp_path):
    done = run_cli("run", "--profile", "tiny", "--out", tmp_path / "run", "--set", "epsilon=9")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "Traceback" not in done.stderr


def test_credentials_in_an_address_are_rejected_and_not_echoed():
    with pytest.raises(BadInput, match="no credentials") as error:
        profiles.load_profile("tiny", ["machine.endpoints.judge.url=http://me:hunter2@127.0.0.1/v1"])
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("ending", ["", "/", "/chat/completions", "/chat/completions/"])
def test_address_may_be_pasted_from_a_servers_example(ending):
    profile = profiles.load_profile("tiny", [f"machine.endpoints.judge.url=http://127.0.0.1/v1{ending}"])
    assert profile.machine.endpoints["judge"].url == "http://127.0.0.1/v1"


def test_file_extends_a_profile_and_its_paths_are_its_own(tmp_path):
    text = '\ufeffextends = "laptop"\r\n[goals]\r\ntrain = "mine.csv"\r\n[models.defender]\r\nname = "other/model"\r\n'
    (tmp_path / "own.toml").write_bytes(text.encode())
    profile = profiles.load_profile(str(tmp_path / "own.toml"))
    assert profile.experiment.goals.train == str(tmp_path / "mine.csv")
    assert profile.experiment.models.defender.revision is None
    profiles.save_profile(profile, tmp_path / "handed.json")
    assert profiles.load_profile(str(tmp_path / "handed.json")) == profile


def test_keys_and_seeds_are_pinned():
    """Stored runs are found by these. A change here orphans them all, and needs a new format."""
    assert digest("a", {"b": 1}) == "3d6f51e1fd2489c7f062f034"
    assert Position((0, "trees", "goal")).at(1, "defender").seed == 381254360


@pytest.mark.parametrize("words", [["--help"], ["plan", "--profile", "paper"], ["plan", "--profile", "tiny"]])
def test_light_commands_load_no_torch(words, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = run_cli(*words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-500:]
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"torch", "transformers"}
    assert not list(tmp_path.iterdir())


def test_every_setting_is_described_and_the_reference_is_current():
    kinds = [kind for kind in vars(settings).values() if isinstance(kind, type) and issubclass(kind, Settings)]
    assert not [name for kind in kinds for name, field in kind.model_fields.items() if not field.description]
    assert (CHECKOUT / "docs" / "settings.md").read_text("utf-8") == format_reference(), "run `nox -s docs`"
