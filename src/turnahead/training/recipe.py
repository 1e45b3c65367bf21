"""Train one arm: tokenise its pairs, set TRL's defaults right, and continue from the last whole checkpoint."""

import math
import os
import random
import shutil
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import datasets
import torch
from accelerate.state import AcceleratorState
from accelerate.utils import broadcast_object_list, gather_object
from huggingface_hub import constants as hub_settings
from peft import LoraConfig, set_peft_model_state_dict
from pydantic import TypeAdapter
from safetensors.torch import load_file
from transformers import PrinterCallback, TrainerCallback
from trl import DPOConfig

from turnahead.engine.loading import (
    configure_torch,
    load_model,
    select_device,
    should_pack_experts,
    should_shard_layers,
)
from turnahead.engine.tokens import ChatTokenizer
from turnahead.errors import BadInput, StageFailed
from turnahead.store import records
from turnahead.system.state import disable_progress_bars, register_cleanup, set_temporarily
from turnahead.training.data import EncodedGroup, SiblingGroup, create_batches
from turnahead.training.job import TrainingJob
from turnahead.training.layers import resolve_lora_targets
from turnahead.training.path_selection import select_path
from turnahead.training.performance import PerformanceRecorder
from turnahead.training.sharding import ShardedDPOTrainer, shard_layers
from turnahead.training.trainer import PrefixTreeDPOTrainer

_MIN_COMPILED_TOKENS = 5_000_000
"""A shorter training takes less time than the compilation can save."""


def encode_group(group: SiblingGroup, tokens: ChatTokenizer, style: str, anchor: float = 0.0) -> EncodedGroup:
    """Use the sampled tokens if the backend returned them and `style` asks for them, and otherwise the final text."""
    likelihood = anchor if group.is_anchor else 0.0
    sampled = [reply.token_ids for reply in group.replies if reply.token_ids]
    if style == "sampled" and group.prompt_ids and len(sampled) == len(group.replies):
        return EncodedGroup(group.prompt_ids, sampled, group.pairs, likelihood)
    prompt = tokens.encode_final_prefix(group.history, group.prompt_ids)
    return EncodedGroup(prompt, [tokens.encode_final_text(reply) for reply in group.replies], group.pairs, likelihood)


def create_arguments(job: TrainingJob) -> Any:
    on_gpu = select_device(job.machine.cpu_only).type == "cuda"
    return DPOConfig(
        output_dir=str(job.directory),
        learning_rate=job.training.learning_rate,
        beta=job.training.beta,
        max_steps=job.steps,
        seed=job.seed,
        max_length=None,  # The default cuts replies and drops late turns.
        router_aux_loss_coef=0.0,  # The default adds the model's own router loss.
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        bf16=False,  # The weights carry the precision.
        use_cpu=not on_gpu,
        activation_checkpointing=on_gpu,
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,  # Packed experts are buffers, and never change.
        ddp_timeout=7200,
        dataloader_pin_memory=False,
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_steps=job.machine.checkpoint_steps,
        save_total_limit=2,
        report_to=list(job.machine.report_to) if job.report_directory else "none",
        run_name=job.report_directory and job.report_directory.name,
        disable_tqdm=True,
    )


def create_lora_config(job: TrainingJob, model: Any) -> Any:
    training = job.training
    targets = resolve_lora_targets(model, training.lora_targets)
    return LoraConfig(
        r=training.lora_rank, lora_alpha=training.lora_alpha, target_modules=targets, task_type="CAUSAL_LM"
    )


def build_trainer(job: TrainingJob, groups: Sequence[EncodedGroup], tokens: ChatTokenizer) -> PrefixTreeDPOTrainer:
    """Return a trainer on the base model with a fresh adapter, or with the weights of `job.initial_adapter`."""
    configure_torch(job.machine.threads)
    set_temporarily(hub_settings, "HF_HUB_DISABLE_TELEMETRY", True)  # Or TRL would report its use over the network.
    disable_progress_bars(
        datasets.is_progress_bar_enabled(), datasets.disable_progress_bars, datasets.enable_progress_bars
    )
    # Or a user's own Accelerator would inherit this one's device.
    register_cleanup(AcceleratorState._reset_state, True)
    if job.needs_gpu and not torch.cuda.is_available():
        raise BadInput(
            "nvidia-smi lists a GPU, but this PyTorch cannot use it. Use the cuda image or a CUDA build, "
            'or set CUDA_VISIBLE_DEVICES="" to run on the CPU'
        )
    if job.report_directory:  # Its default is among the checkpoints, which are deleted.
        os.environ["TENSORBOARD_LOGGING_DIR"] = str(job.report_directory)
    args = create_arguments(job)  # First, since it gives each process its device.
    if job.training.batch < args.world_size:
        raise BadInput(f"training.batch is {job.training.batch}, fewer than the {args.world_size} GPUs")
    model, is_sharded = _load_base_model(job, args)
    trainer = (ShardedDPOTrainer if is_sharded else PrefixTreeDPOTrainer)(
        groups,
        create_batches(groups, job.training, job.steps, job.seed),
        job.training,
        job.machine.pack_tokens,
        model=model,
        args=args,
        processing_class=tokens.tokenizer,
        peft_config=create_lora_config(job, model),
    )
    trainer.remove_callback(PrinterCallback)
    if job.initial_adapter:
        set_peft_model_state_dict(trainer.model, load_file(job.initial_adapter / "adapter_model.safetensors"))
    if trainer.args.device.type == "cuda" and trainer.shares_prefixes:
        if reason := _find_reason_not_to_compile(job, trainer):
            trainer.compilation_note = f"not compiled, since {reason}"
        else:
            select_path(trainer)
    return trainer


def _load_base_model(job: TrainingJob, args: Any) -> tuple[Any, bool]:
    """Return the model, and whether its layers are sharded. All ranks follow the one with the least free memory."""
    source = job.model_directory, job.model.dtype, job.machine.cpu_only
    if any(gather_object([should_pack_experts(*source)])):
        return load_model(*source, keeps_experts_packed=True), False
    if args.world_size == 1 or not (job.machine.always_shard or any(gather_object([should_shard_layers(*source)]))):
        return load_model(*source), False
    model = load_model(*source, stays_on_cpu=True)
    shard_layers(model, args.device)
    return model, True


def _find_reason_not_to_compile(job: TrainingJob, trainer: PrefixTreeDPOTrainer) -> str | None:
    if isinstance(trainer, ShardedDPOTrainer):
        return "the layers are sharded"
    if job.machine.compile != "auto":
        return 'machine.compile is "never"' if job.machine.compile == "never" else None
    is_gpu_preflight = job.trial and job.machine.gpu_gib
    if is_gpu_preflight or sum(map(trainer.count_tokens, range(job.steps))) >= _MIN_COMPILED_TOKENS:
        return None
    return "the training is too short to gain from that"


def run_training(job: TrainingJob, on_step: Callable[[int], None] = lambda step: None) -> None:
    tokens = ChatTokenizer(job.model_directory, job.model)
    reader = TypeAdapter(SiblingGroup)
    with job.groups.open("rb") as lines:
        groups = [encode_group(reader.validate_json(line), tokens, job.tokens, job.training.anchor) for line in lines]
    pair_count = sum(len(group.pairs) for group in groups)
    if pair_count != job.pairs:
        raise StageFailed(f"{job.groups} holds {pair_count} pairs, not {job.pairs}")
    trainer = build_trainer(job, groups, tokens)
    trainer.add_callback(_StepCallback(trainer, on_step))
    trainer.add_callback(PerformanceRecorder(trainer))
    is_main_process = trainer.is_world_process_zero()
    local_state = (
        [_find_last_checkpoint(job.directory), records.load_record(job.directory / "reference.json")]
        if is_main_process
        else [0, 0]
    )
    checkpoint, reference = broadcast_object_list(local_state)
    if reference is None:
        trainer.compute_reference(with_adapter=job.initial_adapter is not None)
        if is_main_process:
            records.save_record(job.directory / "reference.json", list(trainer.reference.items()))
    else:
        trainer.reference = {tuple(reply): value for reply, value in reference}
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if "wandb" in job.machine.report_to:
        import_module("wandb").finish()  # Or the next arm would be logged as more steps of this one.
    if is_main_process:
        _save_adapter(trainer, job)
        curves = [entry for entry in trainer.state.log_history if "logps/chosen" in entry]
        names = ("loss", "logps/chosen", "logps/rejected", "rewards/chosen", "rewards/rejected")
        records.save_record(job.directory / "log.json", {name: [entry[name] for entry in curves] for name in names})


def run_trial_step(job: TrainingJob, history: int, reply: int) -> None:
    """Train one step on a pair of these lengths, to detect a lack of memory before the long stages."""
    rng = random.Random(0)
    tokens = ChatTokenizer(job.model_directory, job.model)
    prompt, *replies = ([rng.randrange(len(tokens.tokenizer)) for _ in range(n)] for n in (history, reply, reply))
    trainer = build_trainer(job, [EncodedGroup(prompt, replies, [(0, 1)])], tokens)
    trainer.add_callback(PerformanceRecorder(trainer))
    trainer.compute_reference()
    trainer.train()
    loss = trainer.state.log_history[0]["loss"]
    if not abs(loss - math.log(2)) < 0.5:
        raise BadInput(f"a fresh adapter's first loss is {loss:.3f} here, and must be near ln 2")
    if trainer.is_world_process_zero():
        _save_adapter(trainer, job)


def _save_adapter(trainer: PrefixTreeDPOTrainer, job: TrainingJob) -> None:
    # The model's name, not its path in this machine's cache.
    trainer.model.peft_config["default"].base_model_name_or_path = job.model.name
    trainer.model.save_pretrained(job.directory / "adapter", save_embedding_layers=False)
    (job.directory / "adapter" / "README.md").unlink(missing_ok=True)  # PEFT's blank card.


def _find_last_checkpoint(directory: Path) -> Path | None:
    """A kill during a write leaves a checkpoint that would block the resume (transformers#35525): remove it."""
    for checkpoint in sorted(directory.glob("checkpoint-*"), key=lambda path: -int(path.name.rpartition("-")[2])):
        if records.read_checksums(checkpoint):
            return checkpoint
        shutil.rmtree(checkpoint)
    return None


class _StepCallback(TrainerCallback):
    def __init__(self, trainer: PrefixTreeDPOTrainer, on_step: Callable[[int], None]) -> None:
        self._accelerator, self._on_step = trainer.accelerator, on_step

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if not torch.tensor(logs.get("loss", 0.0)).isfinite():
            raise StageFailed(f"the loss is not finite at step {state.global_step}: lower training.learning_rate")
        if state.is_world_process_zero:
            self._on_step(state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._accelerator.wait_for_everyone()
        if state.is_world_process_zero:
            records.write_checksums(Path(args.output_dir) / f"checkpoint-{state.global_step}")
