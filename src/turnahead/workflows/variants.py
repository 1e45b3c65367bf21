"""Training variants: more arms, each with trees, pairs and training settings of its own, in one or more rounds."""

from dataclasses import dataclass, field, replace
from itertools import groupby

from turnahead.defenses import BASE, Defense
from turnahead.digests import Position
from turnahead.pipeline.workflow import STEP_NAMES, AnyStage, Step
from turnahead.stages.pairs import BuildPairs
from turnahead.stages.train import Train
from turnahead.workflows.configs import StageConfigs
from turnahead.workflows.parts import add_paper_rules, build_pair_stages


@dataclass
class VariantPart:
    stages: list[tuple[int, AnyStage]] = field(default_factory=list)
    """Each with the number of its round."""
    adapters: list[Train] = field(default_factory=list)
    """Of each variant's last round."""

    def merge_steps(self, first_round: list[AnyStage]) -> list[Step]:
        """Return these stages and `first_round` as steps. Those of a later round are named such as `trees2`."""
        numbered = [*((1, stage) for stage in first_round), *self.stages]
        numbered.sort(key=lambda each: (each[0], STEP_NAMES.index(each[1].name)))
        groups = groupby(numbered, lambda each: each[1].name + (str(each[0]) if each[0] > 1 else ""))
        return [Step(name, [stage for _, stage in group]) for name, group in groups]


def build_variants(configs: StageConfigs, main_pairs: BuildPairs) -> VariantPart:
    """Every round takes the number of steps that `main_pairs` give. Equal stages have equal keys, so each runs once."""
    part = VariantPart()
    for name, variant in configs.experiment.variants.items():
        overrides, defense = configs.experiment.get_variant_settings(name), BASE
        for number in range(1, variant.rounds + 1):
            seed = configs.experiment.seed
            round_configs = StageConfigs(
                configs.run, **overrides, seed=seed if number == 1 else Position((seed, "round", number)).seed
            )
            arm = name if number == variant.rounds else f"{name}-round{number}"
            pair_config = replace(add_paper_rules(round_configs.pairs), trained_rules={arm: variant.rule})
            stages, pairs = build_pair_stages(round_configs, pair_config, defense)
            adapter = Train(round_configs.create_training(), pairs, arm, variant.rule, defense.adapter, main_pairs)
            part.stages += [(number, stage) for stage in (*stages, adapter)]
            defense = Defense(arm, adapter)
        part.adapters.append(adapter)
    return part
