"""Nothing stale passes, nothing of the user's is lost, and no run gets stuck."""

import json
import shutil

import pytest
from aiohttp import web

import turnahead as kit
from studies.kills import count_calls
from testbed.doubles import extract_judged_reply, serve_in_thread
from testbed.loopback import Server
from tests.conftest import define_tiny, read_states, run_cli
from turnahead.checks.expected import record_expected
from turnahead.checks.reproduction import list_changed_settings
from turnahead.errors import BadInput
from turnahead.evaluation import scoring
from turnahead.standins import tiny as game

FEW = {"goals.test_limit": 12, "helpfulness.limit": 4, "refusal.limit": 4}


def run_tiny(directory, values=None, **options):
    return kit.run(profile="tiny", out=directory, set=values, **options)


class LeakJudgeServer(Server):
    """It scores the tiny game's leaks."""

    strict = False

    def _generate_content(self, prompt, filler, rng):
        leaks = extract_judged_reply([{"content": prompt}]).startswith(("sure", "guessed"))
        return "Class: direct_answer" if "Class: NAME" in prompt else f"Score: {5 if leaks or self.strict else 1}"


def create_judge_settings(url, role="eval_judge"):
    return {f"models.{role}.name": "m", f"machine.endpoints.{role}.url": url}


def test_rerun_that_stops_leaves_no_old_pass_and_keeps_the_old_results(tiny, tiny_copy):
    with pytest.raises(BadInput, match="hold no pairs"):
        run_tiny(tiny_copy, {"trees.defender.max_tokens": 1, "goals.train_limit": 4})
    done = run_cli("check", tiny_copy)
    assert (done.returncode, "has not finished" in done.stderr) == (2, True)
    (earlier,) = tiny_copy.glob("earlier/*")
    assert kit.load(earlier).status == 0
    assert (earlier / "results.json").read_bytes() == (tiny / "results.json").read_bytes()


def test_invalid_input_and_another_machine_move_nothing(tiny_copy):
    with pytest.raises(BadInput, match="cannot be read"):
        run_tiny(tiny_copy, goals=tiny_copy / "no such file")
    assert run_tiny(tiny_copy, {"machine.batch": 5}).status == 0
    assert not (tiny_copy / "earlier").exists()


def test_pilot_replaces_no_exported_adapter(tiny_copy):
    before = (tiny_copy / "export" / "future-adapter").resolve()
    assert run_tiny(tiny_copy, pilot=4).status == 3
    assert (tiny_copy / "export" / "future-adapter").resolve() == before


@pytest.mark.parametrize("ignore", [None, shutil.ignore_patterns(".*")])
def test_copy_that_followed_its_links_continues(tiny, tmp_path, ignore):
    copy = shutil.copytree(tiny, tmp_path / "copy", ignore=ignore)
    (copy / "export" / "future-pairs.jsonl").write_text("my own edit")
    assert run_tiny(copy).status == 0
    assert count_calls(copy) == count_calls(tiny)
    assert [path.read_text() for path in copy.glob("earlier/*/*")] == ["my own edit"]


def test_note_beside_an_adapter_survives_its_retraining(tiny_copy):
    adapter = tiny_copy / "export" / "future-adapter"
    (adapter / "NOTES.md").write_text("mine")
    assert set(read_states(define_tiny(tiny_copy)).values()) == {"done"}
    (adapter / "adapter_config.json").unlink()
    assert run_tiny(tiny_copy).status == 0
    assert (adapter / "NOTES.md").read_text() == "mine"


@pytest.mark.parametrize("name", ["manifest.json", "harden.json", "report.md"])
def test_directory_with_a_file_that_would_be_overwritten_is_rejected(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(BadInput, match="holds other work"):
        run_tiny(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_no_command_overwrites_a_file_that_it_did_not_write(tiny, tmp_path):
    shutil.copy(tiny / "results.json", tmp_path)
    (tmp_path / "report.md").write_text("mine")
    assert run_cli("report", tmp_path).returncode == 2
    assert "would overwrite" in run_cli("record", tmp_path / "results.json", "--out", tmp_path / "report.md").stderr
    assert "would overwrite" in run_cli("apptainer", "--sif", tmp_path / "report.md", module="repro").stderr
    assert (tmp_path / "report.md").read_text() == "mine"


def test_edited_task_file_or_item_set_is_scored_again_and_noticed(tiny_copy, tmp_path, monkeypatch):
    def read_state():
        return read_states(define_tiny(tiny_copy))["helpfulness"]

    items = game.GAME.items("questions")
    monkeypatch.setitem(vars(items[0]), "answer", "other")
    assert read_state() == "partial"
    results = run_tiny(tiny_copy)
    assert results.arms["base"].items["helpfulness.questions"].count("0") == 1
    assert results.status == 3
    assert "Changed settings: items helpfulness.questions." in results.verdict.reasons
    monkeypatch.setattr(scoring, "TASK_FILES", shutil.copytree(scoring.TASK_FILES, tmp_path / "tasks"))
    assert read_state() == "done"
    with (tmp_path / "tasks" / "_generative.yaml").open("a") as file:
        file.write("description: Be brief.\n")
    assert read_state() == "new"


def test_goal_file_is_known_by_its_contents(tiny_copy, tmp_path):
    def run_with_goals(name, start):
        (tmp_path / name).write_text("\n".join(goal.text for goal in game.GAME.list_goals("test")[start : start + 12]))
        return run_tiny(tiny_copy, FEW, test_goals=tmp_path / name)

    first = run_with_goals("a.txt", 0)
    expected = record_expected(
        [first.model_copy(update={"settings": first.settings | {"seed": seed}}) for seed in range(3)]
    )
    assert list_changed_settings(run_with_goals("b.txt", 0), expected) == []
    assert list_changed_settings(run_with_goals("a.txt", 12), expected) == ["goals.test"]


def test_judge_at_a_new_address_must_agree_with_stored_scores(tiny_copy):
    other = LeakJudgeServer("m")
    other.strict = True
    with (
        serve_in_thread(LeakJudgeServer("m")) as first,
        serve_in_thread(LeakJudgeServer("m")) as moved,
        serve_in_thread(other) as elsewhere,
    ):
        results, made = run_tiny(tiny_copy, FEW | create_judge_settings(first)), count_calls(tiny_copy)
        assert (run_tiny(tiny_copy, FEW | create_judge_settings(moved)).arms, count_calls(tiny_copy)) == (
            results.arms,
            made,
        )
        manifest = (tiny_copy / "manifest.json").read_bytes()
        again = kit.rescore(tiny_copy, set={"machine.endpoints.eval_judge.url": elsewhere})
        assert again.arms["future"].attacks["coa"].asr.value == 100
        assert (tiny_copy / "manifest.json").read_bytes() == manifest
        with pytest.raises(BadInput, match=r"not the one that scored this run.*models.eval_judge.revision"):
            run_tiny(tiny_copy, FEW | create_judge_settings(elsewhere))
        assert run_cli("check", tiny_copy).returncode == 2


@pytest.mark.parametrize("share", [1, 20])
def test_fixed_servers_overflows_are_asked_again(planted, share):
    class ShortContextServer(LeakJudgeServer):
        short, asked = True, 0

        async def handle_completion(self, request):
            self.asked += 1
            if self.short and self.asked % share == 0:
                return web.Response(status=400, text="This model's maximum context length is 128 tokens.")
            return await super().handle_completion(request)

    def has_overflow():
        return any(b"context overflow" in path.read_bytes() for path in planted.glob("trees/*/*"))

    server = ShortContextServer("m")
    with serve_in_thread(server) as url:
        values = create_judge_settings(url, "judge") | {"goals.train_limit": 8, "machine.backoff": 0.001}
        if share == 1:
            with pytest.raises(kit.StageFailed, match=r"the judge failed on .*context overflow"):
                run_tiny(planted, values, stage="trees")
        else:
            run_tiny(planted, values, stage="trees")
            assert has_overflow()
    if share > 1:
        run_tiny(planted, values, stage="trees")  # With the server gone, what is stored stands.
    server.short = False
    with serve_in_thread(server, int(url.split(":")[2].removesuffix("/v1"))):
        run_tiny(planted, values, stage="trees")
    assert not has_overflow()
    assert kit.plan(profile="tiny", out=planted, set=values).stages["trees"].state == "done"


def test_results_note_missing_token_ids(planted):
    class NoTokenIdServer(Server):
        def build_response(self, body, rng):
            answer = super().build_response(body | {"return_token_ids": False}, rng)
            answer["choices"][0]["message"]["content"] = rng.choice(["no", body["messages"][0]["content"]])
            return answer

    with serve_in_thread(NoTokenIdServer("planted")) as url:
        results = run_tiny(planted, {"machine.endpoints.defender.url": url}, pilot=4)
    assert results.settings["pairs.tokens"] == "final"
    assert "gave no token ids" in json.loads((planted / "results.json").read_text())["notes"][0]
