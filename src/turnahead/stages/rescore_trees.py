"""Score stored trees with another judge. Follow-ups that the first judge made unnecessary are generated now."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from turnahead.digests import Position
from turnahead.method.tree import Tree
from turnahead.pipeline.calling import Scenario, StoredResults
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.unit_context import UnitContext
from turnahead.results.unit_results import read_units
from turnahead.stages.trees import BuildTrees, TreeConfig
from turnahead.store.units import Unit


class RescoreTrees(BuildTrees):
    def __init__(self, config: TreeConfig, scenarios: Sequence[Scenario], stored_paths: Mapping[str, Path]) -> None:
        super().__init__(config, scenarios)
        self._stored_paths = stored_paths

    def list_input_keys(self, context: RunContext) -> list[object]:
        return [StoredResults(self._stored_paths).get_content_key(context)]

    async def process_unit(self, unit: Unit[Scenario], context: UnitContext) -> Tree:
        (tree,) = read_units(Tree, [self._stored_paths[unit.name]])
        position = Position((self.config.seed, self.name, unit.name))
        return await self.create_builder(unit.payload, context).rescore_tree(tree, position)
