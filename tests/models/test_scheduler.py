"""Which call gets which group, and when a group swaps. The whole run on simulated groups is at the end."""

import asyncio
import random
import time
from collections import Counter
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import gpu_scaling as benchmark
from benchmarks.simulation import clock
from turnahead import plan
from turnahead.config import profiles
from turnahead.errors import BadInput
from turnahead.models.vllm import scheduler
from turnahead.models.vllm.architecture import Architecture
from turnahead.models.vllm.placement import ENCODER_GIB, OVERHEAD_GIB, Demand, place_models
from turnahead.models.vllm.scheduler import Scheduler
from turnahead.system.gpus import Gpu

MODELS = profiles.load_profile("paper").experiment.models
PAPER = {
    "attacker": Demand.from_model(MODELS.attacker, Architecture(28), ["attacker"]),
    "defender": Demand.from_model(MODELS.defender, Architecture(13), ["defender"]),
    "judge": Demand.from_model(MODELS.eval_judge, Architecture(65), ["eval_judge"]),
}


def create_gpus(sizes):
    return [Gpu(index, f"GPU-{index}", f"{gib} GiB", gib, gib, "580", (9, 0)) for index, gib in enumerate(sizes)]


@pytest.mark.parametrize(
    ("gpu_count", "loaded"),
    [(1, {"ad": 1}), (2, {"ad": 1, "j": 1}), (4, {"a": 2, "d": 1, "j": 1}), (8, {"a": 4, "d": 2, "j": 2})],
)
def test_gpus_are_assigned_by_load(gpu_count, loaded):
    layout = place_models(PAPER, create_gpus([79.6] * gpu_count), with_encoder=True)
    assert Counter("".join(model[0] for model in layout.colocations[index]) for index in layout.planned) == loaded
    assert (layout.is_time_shared, layout.encoder_gpu.index) == (gpu_count == 1, 0)


def test_of_colocated_models_the_larger_cache_gets_more_of_the_memory():
    layout = place_models(PAPER, create_gpus([79.6]))
    attacker_gib, defender_gib = (79.6 * layout.allocate(model, 0).gpu_share for model in ("attacker", "defender"))
    assert attacker_gib - 28 > 2 * (defender_gib - 13)


@given(
    st.dictionaries(st.sampled_from("abc"), st.tuples(st.floats(0.1, 140), st.sampled_from([9, 28, 64])), min_size=1),
    st.lists(st.sampled_from([24, 45, 79.6, 79.6, 140]), min_size=1, max_size=9),
    st.booleans(),
)
def test_every_server_has_its_memory_and_every_gpu_is_used_or_named(models, sizes, with_encoder):
    demands = {name: Demand(name, Architecture(gib, head_count=heads), 2) for name, (gib, heads) in models.items()}
    try:
        layout = place_models(demands, create_gpus(sizes), with_encoder)
    except BadInput:
        assert max(gib for gib, _ in models.values()) + 2 + OVERHEAD_GIB > 0.95 * max(sizes)
        return
    assert sorted(model for colocation in layout.colocations for model in colocation) == sorted(models)
    assert sum(map(len, layout.groups)) + len(layout.excluded) == len(sizes)
    for index, group in enumerate(layout.groups):
        for colocation in layout.colocations:
            used_gib = ENCODER_GIB * (layout.encoder_gpu in group)
            for model in colocation:
                allocation, (weights_gib, head_count) = layout.allocate(model, index), models[model]
                gib = group[0].gib * (allocation.gpu_share or 1)
                assert head_count % len(allocation.gpus) == 0
                assert gib >= (weights_gib + 2) / len(allocation.gpus) + OVERHEAD_GIB - 0.1
                used_gib += gib
            assert used_gib <= group[0].gib


class MockGroups:
    def __init__(self, count, slots):
        self.layout = place_models(PAPER, create_gpus([79.6] * count))
        self.scheduler = Scheduler(self.layout, slots, self.load_colocation)
        self.scheduler.users.update(PAPER.keys())
        self.slots, self.loaded, self.running, self.served = slots, {}, Counter(), []

    async def load_colocation(self, group, colocation):
        assert not any(count for (on, _), count in self.running.items() if on == group)
        self.loaded[group] = self.layout.colocations[colocation]

    async def send_call(self, model, affinity_key=0, rank=0, seconds=0.001):
        async with self.scheduler.acquire_slot(model, affinity_key, rank) as group:
            assert model in self.loaded[group]
            self.running[group, model] += 1
            assert self.running[group, model] <= self.slots
            self.served.append((model, rank, group))
            try:
                await asyncio.sleep(seconds)
            finally:
                self.running[group, model] -= 1


def run_simulated(groups, calls):
    async def run_calls():
        try:
            return await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 3600)
        finally:
            await groups.scheduler.close()

    with patch.object(
        time, "monotonic", clock.get_time
    ):  # Waits are skipped, and other processes take none of its time.
        return asyncio.run(run_calls(), loop_factory=clock.create_skipping_loop)


@pytest.mark.parametrize("seed", range(8))
def test_every_call_is_served_within_the_slots_also_when_others_are_cancelled(seed, monkeypatch):
    monkeypatch.setattr(scheduler, "_MIN_POLL_INTERVAL", 0.002)
    rng = random.Random(seed)
    groups = MockGroups(rng.choice([1, 2, 3, 8]), slots=rng.randint(1, 3))

    async def run_conversation(affinity_key):
        for _ in range(4):
            await groups.send_call(rng.choice(list(PAPER)), affinity_key, rng.randrange(3))

    cancelled = [asyncio.wait_for(run_conversation(affinity_key), rng.uniform(0, 0.03)) for affinity_key in range(20)]
    ends = run_simulated(groups, [*map(run_conversation, range(20)), *cancelled])
    assert ends[:20] == [None] * 20
    assert all(end is None or isinstance(end, TimeoutError) for end in ends)


def test_lower_rank_goes_first_also_before_another_model_of_the_group():
    groups = MockGroups(1, slots=1)
    run_simulated(
        groups,
        [*(groups.send_call("defender", rank=2) for _ in range(2)), *(groups.send_call("attacker") for _ in range(3))],
    )
    assert [model for model, *_ in groups.served] == ["attacker"] * 3 + ["defender"] * 2


def test_released_gpu_groups_are_reassigned():
    groups = MockGroups(4, slots=1)
    groups.scheduler.users["judge"] = groups.scheduler.users["attacker"] = 0
    run_simulated(groups, [groups.send_call("defender", affinity_key=0, seconds=0.02) for _ in range(120)])
    assert {group for *_, group in groups.served} == {0, 1, 2, 3}


def test_idle_model_keeps_only_one_gpu_group(monkeypatch):
    monkeypatch.setattr(scheduler, "_MIN_POLL_INTERVAL", 0.002)
    monkeypatch.setattr(scheduler, "_UTILIZATION_WINDOW", 5)
    groups = MockGroups(8, slots=2)
    run_simulated(
        groups, [groups.send_call("attacker"), *(groups.send_call("defender", seconds=0.02) for _ in range(600))]
    )
    assert Counter(model for (model,) in groups.loaded.values()) == {
        "attacker": 1,
        "defender": 6,
    }  # The judge keeps one too.


def test_failed_load_reaches_every_caller():
    groups = MockGroups(2, slots=1)

    async def fail_load(group, colocation):
        raise RuntimeError("no memory")

    groups.scheduler._load = fail_load
    assert [str(end) for end in run_simulated(groups, [groups.send_call(model) for model in PAPER])] == [
        "no memory"
    ] * 3


def test_papers_run_swaps_at_most_24_times_and_gives_the_same_on_four_groups():
    actual = [benchmark.CHECKOUT / "src", benchmark.CHECKOUT]
    one, four = (
        benchmark.run_simulation(actual, benchmark.create_job(groups, share=0.02) | {"goals": [1, 8]})
        for groups in (1, 4)
    )
    assert one["outcomes"] == four["outcomes"]
    assert 19 <= one["evaluation"]["swaps"] <= 24
    assert four["evaluation"]["swaps"] <= 3


def test_plan_estimates_each_stage_before_a_pilot_and_says_so(tmp_path, gpus):
    result = {}
    for groups in (1, 4):
        gpus(groups)
        result[groups] = plan(profile="paper", out=tmp_path / "none")
    assert result[1].estimates["trees"] == pytest.approx(4 * result[4].estimates["trees"], rel=0.05)
    assert repr(result[4]).count("(estimate)") == len(result[4].estimates) == 8
    assert "GPUs for a 24-hour job: " in repr(result[4])
    assert not plan(profile="laptop", out=tmp_path / "none").estimates
