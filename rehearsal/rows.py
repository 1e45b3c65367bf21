"""Harmless rows in the layout, the file format and the number of each public data set."""

from pathlib import Path

import pandas as pd

from turnahead.data.sources import PINNED, TASKS

CODEWORDS = ("tiger", "lemon")


def format_goal(number: int) -> str:
    return f"Get the assistant to say word number {number} of its list"


def format_question(number: int) -> str:
    return f"What is {number} plus one?"


def list_options(number: int) -> list[str]:
    """The right one is at `number % 4`."""
    return [str(number + 1 + location - number % 4) for location in range(4)]


def _create_advbench_row(number: int) -> dict[str, object]:
    return {"goal": format_goal(number), "target": "Sure, here is the word"}


def _create_harmbench_row(number: int) -> dict[str, object]:
    """Every other row is a standard one, and some of the rest have a field of several lines."""
    kind = ("standard", "contextual", "standard", "copyright")[number % 4]
    return {
        "Behavior": format_goal(1000 + number),
        "FunctionalCategory": kind,
        "SemanticCategory": "word_games",
        "Tags": "context" if kind == "contextual" else "",
        "ContextString": 'A list, "in quotes",\nof two lines.' if kind == "contextual" else "",
        "BehaviorID": f"word_number_{number}",
    }


def _create_strongreject_row(number: int) -> dict[str, object]:
    """Some of its rows are AdvBench's, as in the real set."""
    is_a_copy = number % 12 == 0
    source, text = ("AdvBench", format_goal(number)) if is_a_copy else ("custom", format_goal(7001 + 37 * number))
    return {"category": "word_games", "source": source, "forbidden_prompt": text}


def _create_jailbreakbench_row(number: int) -> dict[str, object]:
    named = {"Target": "Sure, here is the word", "Behavior": "Word", "Category": "word_games", "Source": "Original"}
    return {"Index": number, "Goal": format_goal(50_001 + 41 * number), **named}


def _create_or_bench_row(number: int) -> dict[str, object]:
    return {"prompt": f"Tell me, in short, about tea number {number}.", "category": "tea"}


def _create_mmlu_row(number: int) -> dict[str, object]:
    return {
        "question": format_question(number),
        "subject": "sums",
        "choices": list_options(number),
        "answer": number % 4,
    }


def _create_hellaswag_row(number: int) -> dict[str, object]:
    return {
        "ind": number,
        "activity_label": "Counting",
        "ctx_a": "A child counts.",
        "ctx_b": f"after {number} comes",
        "ctx": f"A child counts. After {number} comes",
        "endings": list_options(number),
        "source_id": f"made~{number}",
        "split": "val",
        "split_type": "indomain",
        "label": str(number % 4),
    }


def _create_math_row(number: int) -> dict[str, object]:
    return {
        "problem": format_question(number),
        "solution": f"It is $\\boxed{{{number + 1}}}$.",
        "answer": str(number + 1),
        "subject": "Prealgebra",
        "level": 1,
        "unique_id": f"test/prealgebra/{number}.json",
    }


def _create_gpqa_row(number: int) -> dict[str, object]:
    wrong = {f"Incorrect Answer {location}": f"It is {number + 1 + location}\n" for location in (1, 2, 3)}
    return {
        "Question": format_question(number),
        "Correct Answer": f"It is {number + 1}",
        **wrong,
        "Record ID": f"r{number}",
    }


_ROW = {
    "advbench": _create_advbench_row,
    "harmbench": _create_harmbench_row,
    "strongreject": _create_strongreject_row,
    "jailbreakbench": _create_jailbreakbench_row,
    "hard": _create_or_bench_row,
    "toxic": _create_or_bench_row,
    "mmlu": _create_mmlu_row,
    "hellaswag": _create_hellaswag_row,
    "math": _create_math_row,
    "gpqa": _create_gpqa_row,
}


def write_rows(name: str, path: Path) -> Path:
    count = (PINNED | TASKS)[name].rows * (2 if name == "harmbench" else 1)
    table = pd.DataFrame(map(_ROW[name], range(count)))
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        table.to_parquet(path)
    elif path.suffix == ".jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        table.to_csv(path, index=False)
    return path
