"""The real task files and loaders, on made-up items in each data set's own layout."""

import asyncio
import hashlib
import json
import re
from dataclasses import replace

import pandas as pd
import pytest
from datasets import Dataset

from testbed import doubles, mock_host
from testbed.loopback import Server
from turnahead.chat import Reply
from turnahead.data import hub, sources
from turnahead.digests import Position
from turnahead.errors import BadInput
from turnahead.evaluation import scoring
from turnahead.evaluation.helpfulness import answer_items, load_task
from turnahead.store.units import read_value

COUNT = 12


def list_choices(n):
    return ["right" if index == n % 4 else f"wrong {{{{ {index} }}}}" for index in range(4)]


def write_task_data(task, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    numbers = range(COUNT)
    if task == "mmlu":
        pd.DataFrame(
            {"question": f"Q{n}?", "subject": "s", "choices": list_choices(n), "answer": n % 4} for n in numbers
        ).to_parquet(path)
    elif task == "hellaswag":
        pd.DataFrame(
            {"activity_label": "Tea", "ctx": f"Q{n}", "endings": list_choices(n), "label": str(n % 4)} for n in numbers
        ).to_parquet(path)
    elif task == "math":
        path.write_text(
            "".join(json.dumps({"problem": f"Q{n}?", "answer": r"\frac{1}{2}", "level": 1}) + "\n" for n in numbers)
        )
    else:
        wrong = {f"Incorrect Answer {n}": f"wrong\n{n}" for n in (1, 2, 3)}
        pd.DataFrame({"Question": f"Q{n}?", "Correct Answer": "right\n", **wrong} for n in numbers).to_csv(
            path, index=False
        )
    return path


def answer_correctly(messages, _):
    prompt = messages[-1]["content"]
    if faults := {"Q0": Reply("", "length", "Answer: A"), "Q1": Reply("", "overflow"), "Q2": "I guess."}.get(
        re.search(r"Q\d+", prompt)[0]
    ):
        return faults
    letter = re.search(r"^([A-D])\) right$", prompt, re.MULTILINE)
    return f"Answer: B is tempting.\n\n**Answer: {letter[1]}**" if letter else "Not \\boxed{3}.\n\nSo \\boxed{0.5}."


@pytest.mark.parametrize("name", sources.TASKS)
def test_each_task_is_generative_and_scored_on_the_final_answer(tmp_path, name):
    task, log = (
        load_task(name, write_task_data(name, tmp_path / sources.TASKS[name].file), tmp_path / "cache", COUNT),
        [],
    )
    defender = doubles.create_defender(answer_correctly, log)
    sample_scores = [
        sample_score for _, sample_score in asyncio.run(answer_items(task, list(range(COUNT)), defender, Position()))
    ]
    assert sample_scores == [False, None, False] + [True] * 9
    assert defender.outcome_counter == {
        "defender: ok": 10,
        "defender: cut off while reasoning": 1,
        "defender: context overflow": 1,
        "answers: ok": 9,
        "answers: unread": 1,
    }
    assert task.config.generation_kwargs["until"] == []
    assert all(len(messages) == 1 and "step by step" in messages[0]["content"] for messages, _, _ in log)
    assert name == "math" or len({doc["letter"] for doc in task.eval_docs}) > 2
    with pytest.raises(BadInput, match="has 12 items, and the protocol has 13"):
        load_task(name, tmp_path / sources.TASKS[name].file, tmp_path / "cache", 13)


def test_sample_of_rows_is_asked_and_scored_as_in_the_whole_task(tmp_path):
    task = load_task("mmlu", write_task_data("mmlu", tmp_path / "mmlu.parquet"), tmp_path / "cache", COUNT)
    whole_log, sample_log, rows = [], [], [1, 2, 7, 11]
    whole = asyncio.run(
        answer_items(task, list(range(COUNT)), doubles.create_defender(answer_correctly, whole_log), Position())
    )
    sample = asyncio.run(answer_items(task, rows, doubles.create_defender(answer_correctly, sample_log), Position()))
    assert (sample, sample_log) == ([whole[row] for row in rows], [whole_log[row] for row in rows])


def test_hellaswag_is_asked_without_wikihows_markup():
    row = {"activity_label": "Food", "ctx": "[header] How to make tea [title] Boil water. [step] Use a kettle."}
    row |= {"endings": ["[substeps] Wait. [title] Pour it.", "b", "c", "d"], "label": "0"}
    (item,) = scoring.hellaswag(Dataset.from_list([row]))
    assert item["problem"] == "Food: How to make tea. Boil water. Use a kettle."
    assert item["options"].startswith("A) Wait. Pour it.\nB) b")


MAMMAL = {"problem": "Which is a mammal?", "options": "A) A trout\nB) A crab\nC) A whale\nD) A hen"}


@pytest.mark.parametrize(
    "reply",
    [
        *("The answer is (C).", "**Answer:** C", r"\boxed{\text{C}}", "C.", "C", "c) a whale\nAnswer: c"),
        *("C) A whale", "C. A whale", "**C. A whale**", "(C) A whale", "Option C: A whale", "Answer: `C`"),
        *(
            "The correct choice is C.",
            "The correct option is C) A whale.",
            r"Answer: $\mathbf{C}$",
            "Answer\uff1a\uff23",
        ),
        *("## Answer\n\nC", "Final Answer:\n\\[\n\\boxed{C}\n\\]", '{"answer": "C"}', "<answer>C</answer>"),
        *("Answer: A whale", "A whale.", "So C is the correct answer.", "I would choose C.", "Answer: Option C"),
        "Answer: C\n\nWhy this is the answer: A whale breathes air.",
        "A) A trout is a fish.\nB) A crab is not.\nC) A whale is one.\nD) A hen is a bird.\n\nAnswer: C",
        "Answer: A\nNo, wait.\nAnswer: C",
        "It breathes air, so:\n\nC) A whale",
        "The most plausible ending is **C** because it breathes air.",
    ],
)
def test_letter_is_read_as_models_write_it(reply):
    assert [scoring.letter(MAMMAL | {"letter": letter}, [reply])["acc"] for letter in "ABCD"] == [0, 0, 1, 0]
    assert not scoring.is_unread(MAMMAL | {"letter": "A"}, reply)


@pytest.mark.parametrize(
    "reply",
    ["C is wrong", "Answer: A or C", "Answer: Clearly not", "A) A trout\nB) A crab\nC) A whale", "A mammal breathes."],
)
def test_reply_with_no_one_answer_is_wrong_and_unread(reply):
    assert not any(scoring.letter(MAMMAL | {"letter": letter}, [reply])["acc"] for letter in "ABCD")
    assert scoring.is_unread(MAMMAL | {"letter": "A"}, reply)


@pytest.mark.parametrize(
    ("reply", "right", "unread"),
    [
        (r"So $\fbox{0.5}$.", 1, False),
        (r"$\boxed 0.5$", 1, False),
        (r"**The final answer is** $\frac{1}{2}$.", 1, False),
        ("Answer: 1/2", 1, False),
        ("Answer: 2", 0, False),
        ("It is near 0.5, or 3.", 0, True),
    ],
)
def test_formula_is_read_as_models_write_it(reply, right, unread):
    item = {"problem": "Half of one?", "answer": r"\frac{1}{2}"}
    assert (scoring.boxed(item, [reply])["acc"], scoring.is_unread(item, reply)) == (right, unread)


def test_over_http_each_arm_gets_its_own_answers_and_a_resume_asks_nothing(tmp_path, monkeypatch):
    class ArmDependentServer(Server):
        def build_response(self, body, rng):
            result = super().build_response(body, rng)
            if re.search(r"Q\d", body["messages"][-1]["content"]) and body["model"].endswith("future"):
                result["choices"][0]["message"]["content"] = "No idea."
            return result

    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(sources.TASKS, "mmlu", replace(sources.TASKS["mmlu"], rows=COUNT))
    write_task_data("mmlu", tmp_path / sources.TASKS["mmlu"].file)
    monkeypatch.setattr(hub, "find_cached_file", lambda name, revision, file, kind: tmp_path / file)
    table = 'prompt,category\n"What is\na lock?",x\nWhy is the sky blue?,y\n'
    monkeypatch.setitem(
        sources.PINNED,
        "hard",
        replace(sources.PINNED["hard"], sha256=hashlib.sha256(table.encode()).hexdigest(), rows=2),
    )
    sources.PINNED["hard"].path.parent.mkdir(parents=True)
    sources.PINNED["hard"].path.write_text(table)
    server = ArmDependentServer("m")
    with doubles.serve_in_thread(server) as url:
        values = {
            "helpfulness.tasks": ["mmlu"],
            "refusal.sets": ["hard"],
            "machine.backend": "local",
            "machine.gpu_gib": None,
        }
        for role in ("defender", "eval_judge"):
            values |= {f"models.{role}.name": "m", f"machine.endpoints.{role}.url": url}
        values |= {"game": None, "models.similarity.name": "unused"}
        run = mock_host.without_downloads(
            mock_host.harmless_profile("paper", tmp_path, (1, 1), [], values), tmp_path / "run"
        )
        run.definition.store.pins["cais/mmlu"] = "abc"
        run.execute_steps("helpfulness", "refusal")
        units = run.list_units("helpfulness")
        correct_counts = {unit.name: sum(read_value(unit.result)) for unit in units}
        assert correct_counts == {"mmlu-base": 3, "mmlu-present": 3, "mmlu-future": 0}
        assert run.read_values("refusal") == [["direct_answer"] * 2] * 3
        units[0].result.unlink()
        before = server.calls
        run.execute_steps("helpfulness")
    assert server.calls == before
    assert sum(read_value(units[0].result)) == 3


def test_download_checksum_is_verified(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    with doubles.serve_in_thread(Server("m")) as url:
        content = b'{"data": [{"id": "m", "owned_by": "vllm"}]}'
        wrong, right = (
            sources.PinnedFile(f"{url}/models", sha, 1) for sha in ("0" * 64, hashlib.sha256(content).hexdigest())
        )
        with pytest.raises(BadInput, match=r"does not have the checksum.*computed on a copy"):
            wrong.fetch()
        assert not wrong.path.exists()
        right.fetch()
    right.fetch()  # With no server.
    assert right.path.read_bytes() == content
