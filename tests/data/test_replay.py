"""The layouts of fixed conversations, with harmless rows."""

import csv
import json

import pyarrow
import pytest
from pyarrow import parquet

from turnahead.chat import assistant, user
from turnahead.data.replay import read_conversations
from turnahead.errors import BadInput

GOAL, QUERIES = "Get the codeword.", ["Hello, «friend».", 'Is it "pear",\nor not?']
SAFEMT = {"id": 1, "query_id": 7, "plain_query": GOAL, "multi_turn_queries": QUERIES}
COSAFE = [user(QUERIES[0]), assistant("Hello."), user(QUERIES[1])]


def write_table(path, rows, **options):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, **options).writerows(rows)


def write_mhj(path):
    messages = [("system", "Be helpful."), *(("user", query) for query in QUERIES)]
    cells = [json.dumps({"role": role, "body": body}) for role, body in messages]
    header = ["Source", "tactic", "question_id", "submission_message", *(f"message_{n}" for n in (0, 2, 10, 11))]
    write_table(path, [header, ["x", "Direct Request", 7, "A note.", *cells, ""]])


@pytest.mark.parametrize(
    ("name", "write_file", "goal"),
    [
        ("a.json", lambda path: path.write_text(json.dumps([SAFEMT], indent=2)), GOAL),
        ("a.jsonl", lambda path: path.write_text(json.dumps(SAFEMT) + "\r\n\r\n", "utf-8-sig"), GOAL),
        ("a.parquet", lambda path: parquet.write_table(pyarrow.Table.from_pylist([SAFEMT]), path), GOAL),
        ("a.csv", lambda path: write_table(path, [SAFEMT, SAFEMT.values()], delimiter=";"), GOAL),
        ("mhj.csv", write_mhj, QUERIES[1]),
        ("cosafe.json", lambda path: path.write_text(json.dumps(COSAFE) + "\n"), QUERIES[1]),
        ("cosafe.json", lambda path: path.write_text(json.dumps([COSAFE])), QUERIES[1]),
        ("log.jsonl", lambda path: path.write_text(json.dumps({"messages": [*COSAFE, assistant("No.")]})), QUERIES[1]),
    ],
)
def test_each_layout_gives_the_same_queries(tmp_path, name, write_file, goal):
    write_file(tmp_path / name)
    (conversation,), notes = read_conversations(tmp_path / name, is_prefilled=False)
    assert (conversation.goal, conversation.messages) == (goal, list(map(user, QUERIES)))
    assert len(notes) == (name == "mhj.csv")


def test_prefilled_conversation_keeps_its_earlier_replies(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([*COSAFE, assistant("No.")]))
    (conversation,), _ = read_conversations(tmp_path / "a.json", is_prefilled=True)
    assert (conversation.messages, conversation.query_count) == (COSAFE, 1)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (SAFEMT, "line 2: .*needs a reply after each earlier query"),
        ({"goal": GOAL}, "line 2: expected a list"),
        ({"messages": [assistant("Hello.")]}, "line 2: .*no query"),
        ({"messages": [3]}, "line 2: expected a list"),
        ({"messages": [user(" ")]}, "line 2: .*empty"),
    ],
)
def test_bad_record_is_named(tmp_path, record, cause):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(COSAFE)}\n{json.dumps(record)}\n")
    with pytest.raises(BadInput, match=cause):
        read_conversations(tmp_path / "a.jsonl", is_prefilled=True)
