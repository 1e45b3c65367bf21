"""TRL's DPO trainer, computing each history and each distinct reply of a batch once, with no padding.

The loss is the mean over pairs of `compute_losses` + likelihood * (-log π(c) / |c|).
"""

from collections.abc import Sequence
from contextlib import nullcontext
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor
from trl import DPOTrainer
from trl.trainer.utils import add_fused_lm_head

from turnahead.config.settings import Training
from turnahead.engine import attention
from turnahead.engine.equivalence import check_fused_head, check_prefix_sharing, compute_plain_log_probabilities
from turnahead.engine.packed_experts import has_packed_experts
from turnahead.engine.prefix_tree import PrefixTree
from turnahead.training.compiled import CompiledPath
from turnahead.training.data import EncodedGroup, Index, count_tokens, create_packs
from turnahead.training.losses import ReplyScores, compute_losses

_NO_LABEL = -100


class PrefixTreeDPOTrainer(DPOTrainer):
    """A row of its data set is one process's share of one batch, so the batches never depend on the hardware."""

    def __init__(
        self,
        groups: Sequence[EncodedGroup],
        batches: list[list[Index]],
        training: Training,
        pack_tokens: int,
        **trl: Any,
    ) -> None:
        self.groups, self.batches = groups, [sorted(batch) for batch in batches]
        self._training, self._pack_tokens, self._mean_chosen_length = training, pack_tokens, 1.0
        self.reference: dict[tuple[int, int], float] = {}
        """The untrained model's log-probability of each reply, by group and reply."""
        rows = Dataset.from_dict(
            {"step": [step for step in range(len(batches)) for _ in range(trl["args"].world_size)]}
        )
        super().__init__(train_dataset=rows, data_collator=lambda rows: {"step": rows[0]["step"]}, **trl)
        network = self.model.get_base_model().eval()
        add_fused_lm_head(network)  # Again, without the entropy and the other outputs that are not logged here.
        self._fuses_head = check_fused_head(network)
        self.shares_prefixes = self._fuses_head and check_prefix_sharing(network)
        if self.shares_prefixes:
            network.set_attn_implementation(attention.NAME)
        else:
            self._pack_tokens = 0  # A pack is then one pair.
        network.base_model.register_forward_hook(_keep_predicting_nodes, with_kwargs=True)
        self._compiled_path: CompiledPath | None = None
        self._recomputes_layers = self.args.activation_checkpointing
        self.compilation_note = ""

    def describe_path(self) -> str:
        """Return which implementation computes the log-probabilities, and why."""
        if self.shares_prefixes:
            parts = [f"shared prefixes, whose layers are within {self.shares_prefixes.distance:.1g} of transformers"]
        else:
            parts = [f"one sequence at a time, since {self.shares_prefixes.failure}"]
        if has_packed_experts(self.model):
            parts.append("experts packed in MXFP4")
        return "; ".join(filter(None, [*parts, self.compilation_note]))

    def set_compiled_path(self, path: CompiledPath | None) -> None:
        """`path` recomputes layers itself. With None, transformers does that again."""
        if self._compiled_path:
            self._compiled_path.close()
        self._compiled_path, network = path, self.model.get_base_model()
        self.args.activation_checkpointing = self._recomputes_layers and not path
        if self.args.activation_checkpointing:
            network.activation_checkpointing_enable()
        else:
            network.activation_checkpointing_disable()

    def create_packs(self, pairs: Sequence[Index]) -> list[list[Index]]:
        if self._compiled_path:
            return self._compiled_path.create_packs(self.groups, pairs)
        return create_packs(self.groups, pairs, self._pack_tokens)

    def count_tokens(self, step: int) -> int:
        """Return the tokens of the batch with the index `step`, counting each history and each reply once."""
        return count_tokens(self.groups, self.batches[step])

    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset

    @torch.no_grad()
    def compute_reference(self, with_adapter: bool = False, pairs: Sequence[Index] | None = None) -> None:
        """Fill `reference` for each reply in the batches, over all ranks. With `pairs`, this rank scores only those."""
        is_shared = pairs is None
        pairs = [pair for batch in self.batches for pair in batch] if pairs is None else pairs
        packs = self.create_packs(sorted({(group, reply, reply) for group, *both in pairs for reply in both}))
        if is_shared:  # Sharded layers need the same number of passes on every rank.
            packs += packs[-1:] * (-len(packs) % self.args.world_size)
        scores = []
        # A fresh adapter adds zero, and disabling it would compile the layers again.
        with nullcontext() if with_adapter or self._compiled_path else self.model.disable_adapter():
            for pack in packs[self.args.process_index :: self.args.world_size] if is_shared else packs:
                replies = [(group, reply) for group, reply, _ in pack]
                scores += list(zip(replies, self._compute_log_probabilities(self.model, replies).tolist(), strict=True))
        self.reference = dict(gather_object(scores) if is_shared else scores)

    @attention.disable_cudnn()  # The backward pass recomputes attention, and must choose the same kernel.
    def training_step(self, model: Any, inputs: dict[str, int], num_items_in_batch: object = None) -> Tensor:
        model.train()
        disable_dropout(self.model.get_base_model())
        batch = self.batches[inputs["step"]]
        rank, world = self.args.process_index, self.args.world_size
        packs = self.create_packs(self._select_rank_pairs(batch, rank, world))
        self._mean_chosen_length = fmean(len(self.groups[group].replies[chosen]) for group, chosen, _ in batch)
        sums = torch.zeros(5, device=self.accelerator.device)
        for pack in packs:
            # Processes have different numbers of packs, so gradients are exchanged after the last one only.
            with nullcontext() if pack is packs[-1] else self.accelerator.no_sync(model):
                values = self.compute_pair_values(model, pack).sum(1) * world / len(batch)
                self.accelerator.backward(values[0])
            sums += values.detach()
        self._finish_backward(model, batch, len(packs))
        means = self.accelerator.reduce(sums.clone(), "mean").tolist()
        names = ("logps/chosen", "logps/rejected", "rewards/chosen", "rewards/rejected")
        for name, mean in zip(names, means[1:], strict=True):
            self._metrics["train"][name].append(mean)
        return sums[0]

    def _finish_backward(self, model: Any, batch: list[Index], pack_count: int) -> None:
        """A hook after this rank's `pack_count` packs of `batch`. DDP has averaged the gradients by then."""

    def _select_rank_pairs(self, batch: list[Index], rank: int, world: int) -> list[Index]:
        return batch[len(batch) * rank // world : len(batch) * (rank + 1) // world]

    def compute_pair_values(self, model: Any, pairs: Sequence[Index]) -> Tensor:
        """Return by pair the loss, the chosen and rejected log-probabilities, and the chosen and rejected rewards."""
        chosen, rejected = [(f, c) for f, c, _ in pairs], [(f, r) for f, _, r in pairs]
        replies = sorted({*chosen, *rejected})
        log_probabilities = self._compute_log_probabilities(model, replies)
        to_tensor = log_probabilities.new_tensor

        def select_scores(side: list[tuple[int, int]]) -> ReplyScores:
            selected = log_probabilities[[replies.index(reply) for reply in side]]
            lengths = to_tensor([len(self.groups[group].replies[reply]) for group, reply in side])
            return ReplyScores(selected, selected - to_tensor([self.reference[reply] for reply in side]), lengths)

        better, worse = select_scores(chosen), select_scores(rejected)
        weights = to_tensor([self._training.likelihood + self.groups[group].likelihood for group, _ in chosen])
        loss = compute_losses(better, worse, self._training, self._mean_chosen_length)
        loss = loss - weights * better.log_probability / better.length
        rewards = self.beta * better.log_ratio, self.beta * worse.log_ratio
        return torch.stack([loss, better.log_probability, worse.log_probability, *rewards])

    def _compute_log_probabilities(self, model: Any, replies: Sequence[tuple[int, int]]) -> Tensor:
        if self.shares_prefixes:
            return self._score_shared(model, replies)
        return torch.stack([self._score_unshared(model, group, reply) for group, reply in replies])

    def _score_unshared(self, model: Any, group: int, reply: int) -> Tensor:
        """Score a reply as stock TRL does, with its own copy of the history."""
        prompt, tokens = self.groups[group].prompt, self.groups[group].replies[reply]
        ids = torch.tensor([prompt + tokens], device=self.accelerator.device)
        with attention.disable_cudnn():
            if not self._fuses_head:
                return compute_plain_log_probabilities(model, ids, len(tokens)).sum()
            labels = ids.clone()
            labels[:, : len(prompt)] = _NO_LABEL
            by_token: Tensor = model(input_ids=ids, labels=labels, fused_lm_head=True).log_probs[0]
        return by_token[-len(tokens) :].float().sum()

    def _score_shared(self, model: Any, replies: Sequence[tuple[int, int]]) -> Tensor:
        prefix_tree, padded_step = PrefixTree(), None
        if self._compiled_path:
            sequences = (self.groups[group].prompt + self.groups[group].replies[reply][:-1] for group, reply in replies)
            padded_step = self._compiled_path.create_step(prefix_tree, sequences)
        histories = {
            f: prefix_tree.extend_path([], self.groups[f].prompt) for f in dict.fromkeys(f for f, _ in replies)
        }
        edges: dict[tuple[int, int], int] = {}
        owners, terms = [], []
        for number, (group, reply) in enumerate(replies):
            prompt, tokens = self.groups[group].prompt, self.groups[group].replies[reply]
            # A reply's last token predicts nothing, so it is not computed.
            path = prefix_tree.extend_path(list(histories[group]), prompt + tokens[:-1])
            terms += [edges.setdefault(edge, len(edges)) for edge in zip(path[len(prompt) - 1 :], tokens, strict=True)]
            owners += [number] * len(tokens)
        device = self.accelerator.device
        step = padded_step or attention.ForwardStep(prefix_tree, device)
        nodes, labels = torch.tensor(list(edges), device=device).T
        output = model(**step.inputs, predicting_nodes=nodes, shift_labels=labels[None], fused_lm_head=True)
        by_token: Tensor = output.log_probs[0].float()[terms]
        return by_token.new_zeros(len(replies)).index_add(0, torch.tensor(owners, device=device), by_token)


def disable_dropout(network: Any) -> None:
    """Dropout and a router's jitter would set the model apart from its reference. Only checkpointing needs the mode."""
    for module in network.modules():
        module.training = getattr(module, "gradient_checkpointing", False)


def _keep_predicting_nodes(module: Any, args: Any, options: dict[str, Any], output: Any) -> None:
    """Hand TRL's head one hidden state for each reply token. A history's last one serves all its replies."""
    if "predicting_nodes" in options:
        output.last_hidden_state = output.last_hidden_state[:, options["predicting_nodes"]]
