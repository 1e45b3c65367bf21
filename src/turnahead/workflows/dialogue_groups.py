"""Turn the user's dialogues into benign training pairs, in which the reference answer is the chosen reply."""

import random

from turnahead.chat import Reply, add_system_prompt
from turnahead.config.settings import Experiment
from turnahead.data.suite import Inputs
from turnahead.digests import digest
from turnahead.method import benign
from turnahead.training.data import SiblingGroup


def create_dialogue_groups(experiment: Experiment, inputs: Inputs) -> list[SiblingGroup]:
    """Return about as many pairs as the generated benign conversations that they replace.

    With safe replies, each dialogue is also used under the policy's own system prompt. Without that, a model learns
    to refuse whatever does not resemble the user's file.
    """
    max_pairs = experiment.pairs.harmless * len(inputs.train)
    dialogues = sorted(inputs.dialogues.train, key=lambda item: digest(experiment.seed, item))[:max_pairs]
    unhelpful, groups = benign.UNHELPFUL[experiment.pairs.unhelpful], []
    for item in dialogues:
        rng, histories = random.Random(digest(experiment.seed, item)), [item.messages]
        if experiment.pairs.safe_replies:
            histories.append(benign.create_recall_conversation(item.messages[-1]["content"], item.answer, rng))
        rejected_count = min(len(unhelpful), max(1, max_pairs // len(dialogues) // len(histories)))
        for history in histories:
            replies = [Reply(text) for text in (item.answer, *rng.sample(unhelpful, rejected_count))]
            pairs = [(0, rejected) for rejected in range(1, len(replies))]
            groups.append(SiblingGroup(add_system_prompt(history, experiment.system_prompt), None, replies, pairs))
    return groups
