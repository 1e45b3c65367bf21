"""Stock TRL on the same token ids and batches as the kit's trainer."""

from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import DPOConfig, DPOTrainer

from testbed.random_models import END
from turnahead.engine.loading import select_device, select_dtype
from turnahead.training.data import EncodedGroup, Index
from turnahead.training.job import TrainingJob
from turnahead.training.recipe import create_lora_config


def create_stock_trainer(
    job: TrainingJob, families: Sequence[EncodedGroup], batches: list[list[Index]], micro_batch: int, **more: Any
) -> Any:
    """Return stock TRL at its fastest: precomputed reference, no truncation, no router loss, no recomputation."""

    def format_tokens(ids: list[int]) -> str:
        return "".join(f" t{n}" if n != END else " <end>" for n in ids)

    pairs = sorted({pair for batch in batches for pair in batch})
    rows = [
        {
            "prompt": format_tokens(families[f].prompt),
            "chosen": format_tokens(families[f].replies[c]),
            "rejected": format_tokens(families[f].replies[r]),
        }
        for f, c, r in pairs
    ]
    order = [pairs.index(pair) for batch in batches for pair in batch]

    class SameBatches(DPOTrainer):
        def _get_train_sampler(self, *_: Any) -> list[int]:
            return order

    arguments = DPOConfig(
        output_dir=str(job.directory / "stock"),
        learning_rate=job.training.learning_rate,
        beta=job.training.beta,
        max_steps=len(batches),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=job.training.batch // micro_batch,
        precompute_ref_log_probs=True,
        max_length=None,
        router_aux_loss_coef=0.0,
        activation_checkpointing=torch.cuda.is_available(),
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        seed=job.seed,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **more,
    )
    dtype = select_dtype(job.model.dtype, select_device(cpu_only=False))
    model = AutoModelForCausalLM.from_pretrained(job.model_directory, dtype=dtype)
    trainer = SameBatches(
        model,
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(job.model_directory),
        peft_config=create_lora_config(job, model),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer
