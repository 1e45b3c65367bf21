"""What test_cuda.py runs on the mock CUDA device: `python -m tests.engine.cuda_scenarios NAME DIRECTORY`."""

import asyncio
import json
import math
import sys
from pathlib import Path

import safetensors.torch
import torch

from gpucheck.checkpoints import SCALES, list_tensors
from testbed import mock_cuda
from testbed.random_models import END, create_job, save_word_tokenizer
from turnahead.chat import Sampling, user
from turnahead.config import profiles
from turnahead.config.machine import Machine
from turnahead.config.models import Model
from turnahead.engine.tokens import ChatTokenizer
from turnahead.models.local import LocalModel
from turnahead.models.similarity import Encoder
from turnahead.stages.preflight import get_longest_lengths
from turnahead.system.gpus import Gpu
from turnahead.training import recipe
from turnahead.training.data import EncodedGroup
from turnahead.training.job import TrainingJob


def write_sparse_checkpoint(settings, model_directory):
    """A safetensors file of the full size that holds only its header, and so takes no disk."""
    config, tensors = list_tensors(settings)
    header, offset = {}, 0
    for name, tensor in tensors.items():
        dtype = {torch.bfloat16: "BF16", torch.uint8: "U8"}[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    model_directory.mkdir()
    with (model_directory / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + offset)
    (model_directory / "config.json").write_text(json.dumps(config))
    save_word_tokenizer(model_directory, 100)


def train_full_size(directory, name, free_gib, context_length=None):
    """The preflight's step of the profile `name`, with no values."""
    write_sparse_checkpoint(SCALES[name].defender, directory / name)
    mock_cuda.install_device("meta")
    torch.cuda.mem_get_info = lambda *_: (int(free_gib) * 2**30,) * 2
    experiment = profiles.load_profile(name).experiment
    limits = experiment.trees.attacker.max_tokens, experiment.trees.defender.max_tokens
    context_length = int(context_length or experiment.models.defender.context)
    history, reply = get_longest_lengths(experiment.trees.turns, *limits, context_length)
    group = EncodedGroup([3] * history, [[4] * (reply - 1) + [END], [5] * (reply - 1) + [END]], [(0, 1)])
    job = create_job(directory / name, directory / "work", 1, "auto", batch=1)
    trainer = recipe.build_trainer(
        job.model_copy(update={"needs_gpu": True}), [group], ChatTokenizer(job.model_directory, job.model)
    )
    weights_bytes = mock_cuda.state.live_bytes
    trainer.args.save_strategy = "no"
    trainer.compute_reference()
    trainer.train()
    return {
        "lengths": [history, reply],
        "device": str(trainer.model.device),
        "dtype": str(trainer.model.dtype),
        "path": trainer.describe_path(),
        "step_count": trainer.state.global_step,
        "weights_gib": weights_bytes / 2**30,
        "peak_gib": mock_cuda.state.peak_bytes / 2**30,
        "triton_launch_count": mock_cuda.state.triton_launch_count,
    }


def run_miniatures(directory):
    """Train the stored jobs, sample with an adapter, and compare two texts, all with real values."""
    mock_cuda.install_device("cpu")
    safetensors.torch.storage_ptr = lambda tensor: tensor.untyped_storage().data_ptr()
    attend, cudnn_states = torch.nn.functional.scaled_dot_product_attention, set()

    def record_cudnn_state(*tensors, **options):
        if mock_cuda.state.in_backward:
            cudnn_states.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*tensors, **options)

    torch.nn.functional.scaled_dot_product_attention = record_cudnn_state
    replies = {}
    for description in sorted(directory.glob("*-job.json")):
        job = TrainingJob.model_validate_json(description.read_bytes())
        recipe.run_training(job)
        replies[job.directory.name] = sample_greedily(job.model_directory, job.directory / "adapter")
    encoder = Encoder(directory / "encoder", gpu=Gpu(0, "GPU-0000", "Mock H100", 80, 80, "580", (9, 0)))
    similarity = asyncio.run(encoder.similarity("t3 t4", "t3 t5 t6"))
    encoder.close()
    assert math.isfinite(similarity)
    return {
        "replies": replies,
        "similarity": similarity,
        "encoder_device": str(encoder.device),
        "cudnn_in_backward": sorted(cudnn_states),
    }


def sample_greedily(model_directory, adapter):
    async def send_queries():
        model = LocalModel(model_directory, Model(name="random", context=200, dtype="float32"), Machine())
        calls = [(which, [user(query)]) for which in (None, adapter) for query in ("t3 t4 t5", "t3 t4 t6 " * 9)]
        answers = await asyncio.gather(*(model.chat(*call, Sampling(6, with_tokens=True), 0) for call in calls))
        return [answer.reply.token_ids for answer in answers]

    return asyncio.run(send_queries())


if __name__ == "__main__":
    scenario, work_directory, *arguments = sys.argv[1:]
    print(json.dumps(globals()[scenario](Path(work_directory), *arguments)))
