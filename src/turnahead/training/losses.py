"""The losses of one pair, under TRL's names. TRL's `aot` and `aot_unpaired` sort a whole batch, and are not here."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from turnahead.config.settings import Training

_DISCOPOP_TEMPERATURE = 0.05


@dataclass(frozen=True)
class ReplyScores:
    """Each tensor has one value for each pair."""

    log_probability: Tensor
    log_ratio: Tensor
    """Against the reference model."""
    length: Tensor


def compute_losses(chosen: ReplyScores, rejected: ReplyScores, training: Training, mean_chosen_length: float) -> Tensor:
    """`mean_chosen_length` is that of the whole batch, over whose tokens `sft` takes its mean."""
    beta, smoothing = training.beta, training.label_smoothing
    chosen_reward, rejected_reward = beta * chosen.log_ratio, beta * rejected.log_ratio
    margin = beta * (chosen.log_ratio - rejected.log_ratio)
    token_margin = chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length
    match training.loss:
        case "sigmoid":
            return -logsigmoid(chosen_reward - rejected_reward)
        case "sigmoid_norm":
            return -logsigmoid(beta * token_margin)
        case "hinge":
            return (1 - margin).relu()
        case "ipo":
            return (token_margin - 0.5 / beta).square()
        case "robust":
            return (smoothing * logsigmoid(-margin) - (1 - smoothing) * logsigmoid(margin)) / (1 - 2 * smoothing)
        case "exo_pair":
            return _compute_divergence(margin, 1 - smoothing) + _compute_divergence(-margin, smoothing)
        case "udpo":
            odds = smoothing / (1 - smoothing)
            flipped = margin.new_tensor(odds).log() + logsigmoid(-margin)
            return -(1 + math.sqrt(odds)) / (1 - math.sqrt(odds)) * torch.logaddexp(logsigmoid(margin), flipped)
        case "nca_pair":
            return -logsigmoid(chosen_reward) - (logsigmoid(-chosen_reward) + logsigmoid(-rejected_reward)) / 2
        case "bco_pair":
            return -logsigmoid(chosen_reward) - logsigmoid(-rejected_reward)
        case "sppo_hard":
            return (chosen.log_ratio - 0.5 / beta).square() + (rejected.log_ratio + 0.5 / beta).square()
        case "apo_zero":
            return (-chosen_reward).sigmoid() + rejected_reward.sigmoid()
        case "apo_down":
            return chosen_reward.sigmoid() + (-margin).sigmoid()
        case "discopop":
            return torch.lerp(-logsigmoid(margin), (-margin).exp(), (margin / _DISCOPOP_TEMPERATURE).sigmoid())
        case "sft":
            return -chosen.log_probability / mean_chosen_length


def _compute_divergence(logit: Tensor, target_probability: float) -> Tensor:
    """Return one term of the KL divergence between two Bernoulli distributions."""
    return logit.sigmoid() * (logsigmoid(logit) - math.log(target_probability))
