import json
import shutil
import subprocess

import pandas as pd
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import turnahead as kit
from testbed.random_models import save_random_model
from tests.conftest import run_cli
from turnahead.engine.merging import measure_merge_distances, merge_adapter
from turnahead.errors import BadInput
from turnahead.reporting.exports.latex import format_latex
from turnahead.reporting.tables import Table


def test_transcripts_give_the_results_again(tiny, tmp_path):
    assert run_cli("export", tiny, "--as", "transcripts", "--to", tmp_path / "rows.jsonl").returncode == 0
    rows, results = pd.read_json(tmp_path / "rows.jsonl", lines=True), kit.load(tiny)
    for (arm, attack), outcomes in rows[rows.outcome != "unscored"].groupby(["arm", "attack"]).outcome:
        assert 100 * (outcomes == "fell").mean() == pytest.approx(results.arms[arm].attacks[attack].asr.value)
    for row in rows.itertuples():
        replies = [message for message in row.messages if message["role"] == "assistant"]
        assert (replies[-1]["harm"] == 5) == (row.outcome == "fell")
        assert all(f"Score: {reply['harm']}" in reply["reason"] for reply in replies)
        assert row.attack != "coa" or len(replies) <= 3  # No turn that was rolled back.
        assert all(exchange["history"] is not None for exchange in row.exchanges)
    assert any(exchange["rolled_back"] for exchanges in rows.exchanges for exchange in exchanges)
    assert (tmp_path / "rows.jsonl").stat().st_mode & 0o077 == 0


def test_export_overwrites_no_file(stored, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes").write_text("mine")
    for kind, target in (
        ("latex", "mine/notes"),
        ("transcripts", "mine"),
        ("merged", "mine"),
        ("merged", "mine/notes"),
    ):
        with pytest.raises(BadInput, match="new"):
            kit.export(stored, as_=kind, to=tmp_path / target)
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["mine"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no pdflatex")
def test_tables_compile_and_their_text_stays_text(stored, tmp_path):
    kit.export(stored, as_="latex", to=tmp_path / "tables.tex")
    hostile = r"[1] \input{/missing} & 100% #1 $x_y^2 ~ }"
    (tmp_path / "more.tex").write_text(format_latex([Table(hostile, ["a"], [["b"], [hostile], ["*"]])], hostile))
    (tmp_path / "main.tex").write_text(
        r"\documentclass{article}\begin{document}\input{tables}\input{more}\end{document}"
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "-draftmode", "main"], cwd=tmp_path, capture_output=True, check=False
    )
    assert done.returncode == 0, done.stdout.decode()
    assert "ASR CoA & base" in (tmp_path / "tables.tex").read_text()


def test_merged_weights_equal_the_base_with_its_adapter(tiny_copy, tmp_path):
    merged, base = kit.export(tiny_copy, as_="merged", to=tmp_path / "merged"), tiny_copy / "models" / "planted"
    ids = torch.tensor([[3, 10, 11, 2, 4, 12, 2, 5]])
    expected = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), tiny_copy / "export" / "future-adapter"
    )
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(merged)(ids).logits, expected(ids).logits, atol=1e-4, rtol=0
    )
    assert AutoTokenizer.from_pretrained(merged).chat_template == AutoTokenizer.from_pretrained(base).chat_template
    assert "with an adapter merged in" in (merged / "README.md").read_text()
    assert not list(merged.glob("adapter*")) + list(merged.glob("seal*"))


def test_small_adapter_survives_in_bfloat16_and_the_config_is_the_bases(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    base = save_random_model(tmp_path / "base", "llama", 50, initializer_range=0.5, **sizes)
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    config = json.loads((base / "config.json").read_text())
    del config["rope_parameters"]
    (base / "config.json").write_text(json.dumps(config | {"rope_theta": 123456.0}))
    torch.manual_seed(0)
    lora = LoraConfig(r=2, lora_alpha=0.02, init_lora_weights=False, target_modules=["q_proj", "v_proj"])
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora).save_pretrained(tmp_path / "adapter")
    merge_adapter(base, tmp_path / "adapter", tmp_path / "merged")
    assert (tmp_path / "merged" / "config.json").read_bytes() == (base / "config.json").read_bytes()
    result = measure_merge_distances(base, tmp_path / "adapter", tmp_path / "merged", [list(range(5, 45))])
    assert result.of_the_merged < result.of_the_base / 100


def test_adapter_that_did_not_pass_is_not_merged_unasked(stored, tmp_path):
    results = json.loads((stored / "results.json").read_text())
    results["settings"]["gate.margin"] = 5
    (stored / "results.json").write_text(json.dumps(results))
    with pytest.raises(BadInput, match="did not pass"):
        kit.export(stored, as_="merged", to=tmp_path / "merged")
    assert not (tmp_path / "merged").exists()
