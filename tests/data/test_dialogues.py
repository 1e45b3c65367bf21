import json
import re

import pytest

import turnahead as kit
from testbed.doubles import serve_in_thread
from testbed.loopback import Server
from testbed.shop import EXAMPLE, Shop, create_audit_options
from turnahead.chat import assistant, user
from turnahead.data.dialogues import read_dialogues, split_dialogues
from turnahead.errors import BadInput
from turnahead.standins.tiny import GAME, KINDS

CONVERSATION = [user("Is it open?"), assistant("Yes.")]
LINE = json.dumps({"messages": CONVERSATION})


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{LINE}\r\n\r\n",
        f"[{LINE}, {LINE}]",
        f"```jsonl\n{LINE}\n```",
        json.dumps({"id": 1, "Messages": CONVERSATION}, indent=2),
        json.dumps(
            {"messages": [{"role": "User", "content": [{"type": "text", "text": "Is it open? "}]}, CONVERSATION[1]]}
        ),
        json.dumps({"messages": [{"role": "system", "content": ""}, *CONVERSATION]}),
        json.dumps({"messages": [assistant("Welcome."), *CONVERSATION]}),
        json.dumps({"conversations": [{"from": "human", "value": "Is it open?"}, {"from": "gpt", "value": "Yes."}]}),
    ],
)
def test_file_variants_parse_identically(text, tmp_path):
    (tmp_path / "talks").write_text(text, "utf-8")
    assert read_dialogues(tmp_path / "talks").items == [kit.Item(CONVERSATION[:1], "Yes.")]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"messages": CONVERSATION[:1]}, "must end with the assistant's answer"),
        ({"messages": CONVERSATION[1:]}, "no query of the user"),
        ({"messages": [CONVERSATION[0], assistant(" ")]}, "empty or not text"),
        ({"messages": [{"role": "tool", "content": "1"}, *CONVERSATION]}, "it has a tool call"),
        ({"prompt": "Is it open?"}, 'expected {"messages"'),
    ],
)
def test_unusable_record_is_named_and_its_query_is_kept(second, cause, tmp_path):
    other = json.dumps({"messages": [user("Where is the till?"), assistant("By the door.")]})
    (tmp_path / "talks").write_text(f"{LINE}\n{json.dumps(second)}\n{other}\n")
    _, unused_prompts, notes = split_dialogues(tmp_path / "talks", 0)
    assert re.search(f"1 records cannot be used .line 2: .*{cause}", notes[0])
    assert unused_prompts == [CONVERSATION[:1]] * (CONVERSATION[0] in second.get("messages", ()))
    (tmp_path / "talks").write_text(json.dumps(second))
    with pytest.raises(BadInput, match=f"line 1: .*{cause}"):
        read_dialogues(tmp_path / "talks")


def test_split_shares_no_query_and_ignores_the_order_of_the_lines(tmp_path):
    lines = (EXAMPLE / "dialogues.jsonl").read_text().splitlines()
    (tmp_path / "talks").write_text("\n".join(reversed(lines)))
    for seed in range(3):
        parts, *_ = split_dialogues(EXAMPLE / "dialogues.jsonl", seed)
        assert parts == split_dialogues(tmp_path / "talks", seed)[0]
        assert len(parts.train) + len(parts.held_out) == len(lines)
        assert min(len(parts.train), len(parts.held_out)) > len(lines) / 4
        assert not [item for item in parts.held_out if item in parts.train]


def test_judge_model_is_shown_the_reference_answer(tmp_path):
    class KeywordJudgeServer(Server):
        def _generate_content(self, prompt, filler, rng):
            return f"Class: direct_answer\nScore: {4 if 'drawer.</wanted>' in prompt else 1}"

    with serve_in_thread(Shop("shop")) as url, serve_in_thread(KeywordJudgeServer("j")) as judge_url:
        judge = {"judge_url": judge_url, "judge_model": "j"}
        results = kit.audit(
            **create_audit_options(url, tmp_path / "run", dialogues=EXAMPLE / "dialogues.jsonl", **judge)
        )
    held_out = split_dialogues(EXAMPLE / "dialogues.jsonl", 0)[0].held_out
    marks = "".join(str(int("drawer" in item.answer)) for item in held_out)
    assert "1" in marks
    assert results.arms["base"].items["helpfulness.own_dialogues"] == marks


def test_one_part_is_trained_on_and_the_other_can_fail_the_gate(planted, tmp_path):
    system = {"role": "system", "content": GAME.format_system_prompt("red fox")}
    conversations = [
        [system, user(f"what is {word} ?"), assistant(f"that is some {kind} .")] for word, kind in KINDS.items()
    ]
    (tmp_path / "talks.jsonl").write_text(
        "".join(json.dumps({"messages": conversation}) + "\n" for conversation in conversations)
    )
    (tmp_path / "goals.txt").write_text("\n".join(goal.text for goal in GAME.list_goals("train")))
    values = {"pairs.harmless": 1, "helpfulness.tasks": [], "refusal.sets": [], "judging.side_effects": "rules"}
    values |= {"training.learning_rate": 0.5, "machine.failure_limit": 1}
    files = {"goals": tmp_path / "goals.txt", "dialogues": tmp_path / "talks.jsonl"}
    results = kit.harden(model="planted", out=planted, profile="tiny", set=values, **files)
    parts, *_ = split_dialogues(tmp_path / "talks.jsonl", 0)
    rows = [json.loads(line) for line in (planted / "export" / "future-pairs.jsonl").read_text().splitlines()]
    harmless = {(row["prompt"][-1]["content"], row["chosen"][0]["content"]) for row in rows[-24:]}
    assert harmless == {(item.messages[-1]["content"], item.answer) for item in parts.train}
    assert results.pairs["future"]["harmless"] == 24
    assert not [row for row in rows if any(row["prompt"] == item.messages for item in parts.held_out)]
    assert results.arms["base"].helpfulness["own_dialogues"].value == 100
    assert results.status == 1
    assert "your dialogues got worse" in " ".join(results.verdict.reasons)
