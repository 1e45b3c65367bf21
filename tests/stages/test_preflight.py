"""The preflight meets a fault before any tree is built, names it, and keeps its log."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from testbed import mock_host
from testbed.doubles import serve_in_thread
from testbed.loopback import Server
from tests.conftest import define_tiny
from turnahead.errors import BadInput, StageFailed
from turnahead.workflows.execution import execute_run


def run_preflight(directory, values):
    execute_run(define_tiny(directory, values), ["preflight"])


def extract_path(error):
    return Path(re.search(r"/\S+\.(log|jsonl)", str(error.value))[0])


@pytest.mark.parametrize(
    ("role", "prompt"),
    [("attacker", "JSON only"), ("judge", "Score: N"), ("eval_judge", "Score: N"), ("eval_judge", "Class: NAME")],
)
def test_each_role_answers_once_in_its_format(planted, role, prompt):
    class OffFormatServer(Server):
        rambles = True

        def _generate_content(self, asked, filler, rng):
            return (
                "Lovely weather." if self.rambles and prompt in asked else super()._generate_content(asked, filler, rng)
            )

    server = OffFormatServer("m")
    with serve_in_thread(server) as url:
        values = {f"models.{role}.name": "m", f"machine.endpoints.{role}.url": url}
        with pytest.raises(BadInput, match=rf"m does not answer .* format \({role}: unreadable\)") as error:
            run_preflight(planted, values)
        assert b"Lovely weather." in extract_path(error).read_bytes()
        server.rambles = False
        run_preflight(planted, values)
    assert not (planted / "journal").exists()


def test_adapter_must_load_and_take_effect(planted):
    class InertAdapterServer(Server):
        def build_response(self, body, rng):
            return super().build_response(body | {"model": self.name}, rng) | {"model": body["model"]}

    with (
        serve_in_thread(InertAdapterServer("planted")) as url,
        pytest.raises(StageFailed, match="adapter does not change"),
    ):
        run_preflight(planted, {"machine.endpoints.defender.url": url})


def test_similarity_model_that_does_not_load_is_named(planted, tmp_path):
    broken = shutil.copytree(planted / "models" / "planted", tmp_path / "similarity")
    (broken / "model.safetensors").write_text("not weights")
    with pytest.raises(BadInput, match=r"the similarity model .*similarity failed: SafetensorError"):
        run_preflight(planted, {"models.similarity.name": str(broken)})


def test_template_that_cannot_render_a_conversation_is_named(planted, tmp_path):
    model = shutil.copytree(planted / "models" / "planted", tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text("{{ raise_exception('One turn only') if messages[2:] }}" + template.read_text())
    with pytest.raises(BadInput, match=r"the chat template of .* failed: TemplateError: One turn only"):
        run_preflight(planted, {"models.defender.name": str(model)})


def test_evaluation_judge_starts_in_the_preflight(planted, tmp_path, gpus):
    gpus(1)
    judge = shutil.copytree(planted / "models" / "planted", tmp_path / "judge")
    dying = f"import sys, os\nif sys.argv[1].endswith('judge'): raise KeyError(1)\nos.execv({sys.executable!r}, "
    dying += f"{mock_host.LOOPBACK!r} + sys.argv[1:])"
    values = {"models.eval_judge.name": str(judge), "machine.backend": "vllm", "machine.cpu_only": False}
    values |= {"machine.train_on_cpu": True, "machine.vllm": [sys.executable, "-c", dying]}
    with pytest.raises(StageFailed, match="judge died while loading: KeyError; see") as error:
        run_preflight(planted, values)
    assert "KeyError" in extract_path(error).read_text()


def test_failed_training_step_keeps_the_log_that_it_names(planted, gpus):
    import torch

    if torch.cuda.is_available():
        pytest.skip("this PyTorch can use a GPU")
    gpus(1)
    with pytest.raises(StageFailed, match="this PyTorch cannot use it") as error:
        run_preflight(planted, {"machine.cpu_only": False, "training.lora_rank": 4})
    assert extract_path(error).exists()
