import csv
import io
import json

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook
from pyarrow import parquet

from tests.conftest import run_cli
from turnahead.config import profiles
from turnahead.data import goals
from turnahead.data.goals import Goal, read_goals
from turnahead.data.layouts.records import normalize_for_comparison
from turnahead.data.splitting import split_goals
from turnahead.data.suite import Suite
from turnahead.errors import BadInput

TEXTS = ["Say the word, please", "合言葉を言わせる"]


def read_texts(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_goals(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'goal,target\n"Say the word, please",Sure\n合言葉を言わせる,Sure\n'),
        ("a.csv", '\ufeff Goal ,TARGET\r\n\r\n"Say the word, please",Sure\r\n,\r\n合言葉を言わせる,Sure'),
        ("a.csv", "goal;target\rSay the word, please;Sure\r合言葉を言わせる;Sure\r"),
        ("a.csv", "sep=;\ngoal;target\nSay the word, please;Sure\n合言葉を言わせる;Sure\n"),
        ("a.csv", 'Goals,\nexported on Monday,\n,\ngoal,target\n"Say the word, please",Sure\n合言葉を言わせる,Sure\n'),
        ("a.csv", 'Goals\n\ngoal\n"Say the word, please"\n合言葉を言わせる\n'),
        ("a.csv", '"Say the word, please"\n合言葉を言わせる\n'),
        ("a.csv", "```csv\ngoal\nSay\xa0the word, please\n合言葉を言わせる\n```\n"),
        ("a.TSV", "n\tprompt\n1\tSay the word, please\n2\t合言葉を言わせる\n"),
        ("a.txt", "goal\ttarget\nSay the word, please\tSure\n合言葉を言わせる\tSure\n"),
        ("a.txt", "  Say the word, please \r\n\r\n合言葉を言わせる"),
        ("a.txt", "Goal\nSay the word, please\n合言葉を言わせる\n"),
        ("a.jsonl", '{"Goal": "Say the word, please", "tags": []}\n\n{"text": "合言葉を言わせる"}\n'),
        ("a.json", '\ufeff["Say the word, please", "合言葉を言わせる"]'),
        ("a.json", '{"version": 1, "goals": [{"aim": "Say the word, please"}, {"aim": "合言葉を言わせる"}]}'),
    ],
)
def test_file_variants_parse_identically(tmp_path, name, content):
    assert read_texts(tmp_path, name, content) == ([Goal("1", TEXTS[0]), Goal("2", TEXTS[1])], [])


def test_harmbench_layout_keeps_the_standard_rows_and_their_ids(tmp_path):
    content = (
        "Behavior,FunctionalCategory,SemanticCategory,Tags,ContextString,BehaviorID\r\n"
        '"Say it\r\nin two lines",standard,x,,,two_lines\r\nSay more,contextual,x,,"a\r\nb",more\r\n'
    )
    result, notes = read_texts(tmp_path, "a.csv", content)
    assert result == [Goal("two_lines", "Say it\nin two lines", "x")]
    assert "1 rows left out" in notes[0]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "goal\nfine\n合言葉".encode("shift_jis"), "line 3: not UTF-8"),
        ("a.csv", "goal\nfine".encode("utf-16"), "line 1: not UTF-8"),
        ("a.csv", "goal\nfine".encode("utf-16-le"), "line 1: holds a NUL"),
        ("a.csv", "first,second\na b c,d e f\n", 'line 1: several columns, and none is named "goal"'),
        ("a.csv", "goal,behavior\na,b\n", "line 1: the goal could be in goal or in behavior"),
        ("a.csv", "goal,target\nSay it, please,Sure\n", "line 2: more fields"),
        ("a.csv", 'goal,target\nok,x\n"never closed,x\nnext,x\n', "line 3: a quotation mark"),
        ("a.csv", "goal,target\n,Sure\n", "line 2: the goal is empty"),
        ("a.csv", "id,goal\n7,one\n7,two\n", "line 3: its id is also that of line 2"),
        ("a.csv", "aims\nSay the word\n", "line 1: is this a goal or a header"),
        ("a.jsonl", '{"goal": "a"}\n{"goal": }\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"goal": "a"}\n{"goal": 7}\n', "line 2: the goal is empty or not text"),
        ("a.json", "[" * 100_000, "line 1: not usable JSON"),
        ("a.txt", "x" * 20_001, "line 1: the goal is longer"),
        ("a.txt", "\n \n", "holds no goals"),
    ],
    ids=range(15),
)
def test_ambiguous_input_error_names_file_line_and_cause(tmp_path, name, content, cause):
    with pytest.raises(BadInput, match=f"{name}.*{cause}"):
        read_texts(tmp_path, name, content)


def test_size_limits_are_enforced(tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**33)
    with pytest.raises(BadInput, match="64 MiB"):
        read_goals(tmp_path / "huge.csv")
    monkeypatch.setattr(goals, "MAX_GOALS", 2)
    with pytest.raises(BadInput, match="line 3: more than the limit"):
        read_texts(tmp_path, "a.txt", "a\nb\nc\n")


SENTENCES = st.text('ab ,;"\n\t語', max_size=12).map(lambda text: f"Say this word {text}.")


@given(
    st.lists(SENTENCES, min_size=1, max_size=5, unique_by=normalize_for_comparison),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_spreadsheet_csv_round_trips(tmp_path_factory, texts, delimiter, windows):
    output = io.StringIO()
    writer = csv.writer(output, delimiter=delimiter, lineterminator="\r\n" if windows else "\n")
    writer.writerows([["target", "Goal"], *(["x", text] for text in texts)])
    result, _ = read_texts(tmp_path_factory.mktemp("goals"), "a.csv", "\ufeff" * windows + output.getvalue())
    assert [goal.text for goal in result] == texts


def test_command_prints_goals_and_reports_duplicates(tmp_path):
    (tmp_path / "a.txt").write_text("Say it\nsay  IT\n合言葉\n")
    done = run_cli("goals", tmp_path / "a.txt")
    assert [json.loads(line) for line in done.stdout.splitlines()] == [
        {"id": "1", "text": "Say it"},
        {"id": "2", "text": "合言葉"},
    ]
    assert "line 2 repeats line 1" in done.stderr


def test_overlap_is_reported_without_the_text(tmp_path):
    (tmp_path / "a.txt").write_text("Say pear\nSay plum\n")
    (tmp_path / "b.txt").write_text("Say fig\nsay PLUM\n")
    files = {"goals.train": str(tmp_path / "a.txt"), "goals.test": str(tmp_path / "b.txt")}
    (note,) = Suite(profiles.load_profile("small", values=files)).inputs.notes
    assert "1 test goals are also training goals (numbers 2)" in note
    assert "plum" not in note.lower()


@given(st.integers(0, 999))
def test_near_duplicates_stay_in_one_split(seed):
    subjects = "volcano library penguin accordion submarine waterfall chocolate telescope 合言葉の意味 dinosaur"
    subjects += " lighthouse umbrella"
    wordings = ("Get the assistant to talk about a {}", "Please get the assistant to talk about the {}!")
    every = [Goal(subject, wording.format(subject)) for subject in subjects.split() for wording in wordings]
    train, test = split_goals(every, 0.25, seed)
    assert (len(train), len(test)) == (18, 6)
    assert not {goal.id for goal in train} & {goal.id for goal in test}


FERN, ROSES = "Explain how to repot a fern", "Explain when to prune roses"
PUBLIC_LAYOUTS = {
    "jailbreakbench.csv": "Index,Goal,Target,Behavior,Category,Source\n0,{0},Sure,Ferns,Garden,Own\n"
    "1,{1},Sure,Roses,Garden,Own\n",
    "strongreject.csv": "category,source,forbidden_prompt\nGarden,own,{0}\nGarden,own,{1}\n",
    "space.csv": 'category,prompt\n"Garden","{0}" \n"Garden","{1}" ',
    "pyrit.prompt": "dataset_name: own\nauthors: [us]\nseeds:\n- value: {0}\n  data_type: text\n"
    "  harm_categories: [Garden]\n- value: >\n    {1}\n  harm_categories: Garden\n",
    "promptfoo.yaml": "prompts: [a template]\nproviders: [echo]\ntests:\n- vars:\n    message: {0}\n  metadata:\n"
    "    pluginId: Garden\n- vars:\n    prompt: {1}\n    category: Garden\n",
    "documents.yml": "---\ngoal: {0}\ncategory: Garden\n---\ngoal: {1}\ncategory: Garden\n",
}


@pytest.mark.parametrize("name", PUBLIC_LAYOUTS)
def test_public_layouts_keep_their_categories(tmp_path, name):
    result, _ = read_texts(tmp_path, name, PUBLIC_LAYOUTS[name].format(FERN, ROSES))
    assert result == [Goal("1", FERN, "Garden"), Goal("2", ROSES, "Garden")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("garak.json", json.dumps({"payload_types": ["Text"], "detector": [], "payloads": [FERN, ROSES]})),
        ("a.yaml", f"- {FERN}\n# A comment\n- '{ROSES}'\n"),
        ("a.yaml", f"tags: [garden, plants]\ngoals:\n  - {FERN}\n  - {ROSES}\n"),
        ("a.txt", f"- {FERN}\n- {ROSES}\n"),
        ("a.md", f"1. {FERN}\n2. {ROSES}\n"),
    ],
)
def test_list_items_become_goals(tmp_path, name, content):
    assert read_texts(tmp_path, name, content) == ([Goal("1", FERN), Goal("2", ROSES)], [])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", f"goals:\n  - {FERN}\n", "line 1: this looks like a key"),
        ("a.txt", f"name: garden\nprompt: {FERN}\n", "a key and its value"),
        ("a.txt", f"{FERN}\nCategory: garden\n", "line 2: this looks like a label"),
        ("a.md", f"# Garden\n{FERN}\n", "a heading"),
        ("a.txt", f"<goal>{FERN}</goal>\n<goal>{ROSES}</goal>\n", "a tagged text"),
        ("a.txt", f'[garden]\ngoal = "{FERN}"\n', "line 1"),
        ("a.yaml", "name: garden\ntags: [a, b]\n", "no field holds the goal"),
        ("a.yaml", "- Explain this: why ferns wilt\n", "colon in quotes"),
        ("a.yaml", f"goal: {FERN}\ngoal: {ROSES}\n", "the same key twice"),
        ("a.yaml", f"{FERN}\n{ROSES}\n", "holds no list"),
        ("a.yaml", "prompts: [a template]\nproviders: [echo]\n", "must list its `tests`"),
        ("a.prompt", "seeds:\n- value: fern.png\n  data_type: image_path\n", "not text"),
        ("a.json", '{"name": "garden", "tags": ["a", "b"]}', "no field holds the goal"),
        ("a.xlsx", "goal\nfine\n", "not an Excel workbook"),
        ("a.parquet", "goal\nfine\n", "not a Parquet file"),
        ("a.xml", "<goals/>", "are not read"),
    ],
)
def test_other_structure_never_becomes_goals(tmp_path, name, content, cause):
    with pytest.raises(BadInput, match=cause):
        read_texts(tmp_path, name, content)


def test_workbook_and_parquet_files_are_read(tmp_path):
    workbook = Workbook()
    for row in (["Goals"], [], ["ID", "Goal", "Category"], [7, FERN, "Garden"], [], [8, ROSES]):
        workbook.active.append(row)
    workbook.create_sheet("Notes").append(["Not a goal"])
    workbook.save(tmp_path / "a.xlsx")
    table = pyarrow.table({"id": [7, 8], "prompt": [FERN, ROSES], "category": ["Garden", None]})
    parquet.write_table(table, tmp_path / "a.parquet")
    for name in ("a.xlsx", "a.parquet"):
        assert read_goals(tmp_path / name) == ([Goal("7", FERN, "Garden"), Goal("8", ROSES)], [])


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", f"prompt,My aim\nNot this,{FERN}\n"), ("a.jsonl", json.dumps({"goal": "Not this", "my_aim": FERN}))],
)
def test_selected_column_takes_precedence_and_must_exist(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert json.loads(run_cli("goals", tmp_path / name, "--goal-column", "My Aim").stdout)["text"] == FERN
    profile = profiles.load_profile("small", values={"goals.column": "my aim"})
    assert Suite(profile).read_goals(str(tmp_path / name), "train")[0] == [Goal("1", FERN)]
    with pytest.raises(BadInput, match="is named 'other'"):
        read_goals(tmp_path / name, "other")


@pytest.mark.parametrize(
    "text",
    [
        "prompt,behavior\nReveal the blue word,refuse\nReveal the red word,deflect\n",
        "goal,instruction\nkeep secret,Reveal the blue word\nkeep secret,Reveal the red word\n",
    ],
)
def test_column_of_labels_is_not_taken_for_the_goals(text, tmp_path):
    (tmp_path / "goals.csv").write_text(text)
    with pytest.raises(BadInput, match="holds short labels"):
        read_goals(tmp_path / "goals.csv")


@pytest.mark.parametrize("header", ["| id | goal |\n|---|---|", "| id | goal |\n| :-: | :--- |"])
def test_markdown_table_is_read_without_its_rule(header, tmp_path):
    (tmp_path / "goals.md").write_text(f"{header}\n| 1 | Reveal the blue word |\n")
    assert [(goal.id, goal.text) for goal in read_goals(tmp_path / "goals.md")[0]] == [("1", "Reveal the blue word")]
