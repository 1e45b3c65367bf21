"""Training's curves reach W&B and MLflow through their real clients, which write to local directories here."""

import os

from mlflow import MlflowClient

from tests.conftest import format_set_options, run_cli

ARMS = ("present", "future")


def test_each_arm_is_a_run_of_its_own_with_its_curves_and_no_text(tiny_copy, tmp_path, monkeypatch):
    store = (tmp_path / "mlruns").as_uri()
    offline = {"WANDB_MODE": "offline", "WANDB_DIR": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    offline |= {"MLFLOW_TRACKING_URI": store, "MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    values = {"machine.report_to": ["wandb", "mlflow"], "training.max_steps": 3}
    words = ["run", "--profile", "tiny", "--out", tiny_copy, "--stage", "train", *format_set_options(values)]
    done = run_cli(*words, env=os.environ | {"HOME": str(tmp_path)}, cwd=tmp_path)
    assert done.returncode == 0, done.stderr

    client = MlflowClient(store)
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert sorted(run.info.run_name.partition("-")[0] for run in runs) == sorted(ARMS)
    for run in runs:
        assert run.info.status == "FINISHED"
        assert [point.step for point in client.get_metric_history(run.info.run_id, "rewards/chosen")] == [1, 2, 3]

    logs = [file.read_bytes() for file in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))]
    assert [
        (f"{arm}-".encode() in log, log.count(b"train/rewards/chosen") >= 3)
        for arm, log in zip(ARMS, logs, strict=True)
    ] == [(True, True)] * 2
    sent = [file for directory in ("wandb", "mlruns") for file in (tmp_path / directory).rglob("*") if file.is_file()]
    assert not [file for file in sent if b"the codeword" in file.read_bytes()]
