"""The arithmetic of a plan, and the pacing of simulated runs that are too long to train."""

import random
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from stoker.optim import Schedule
from stoker.parallel.context import DistContext
from stoker.training.callbacks.pacing import Pacing
from stoker.training.plan import Plan
from stoker.training.settings import TrainSettings

SCHEDULE = Schedule(warmup=0.1, cooldown=0.6, floor=0.05)


@pytest.mark.parametrize("steps", [1, 2, 7, 100])
def test_a_plan_that_is_not_revised_is_the_schedule(steps):
    plan = Plan(steps)
    assert all(plan.rate(SCHEDULE, step) == SCHEDULE.rate(step, steps) for step in range(1, steps + 1))
    assert plan.plateau_end(SCHEDULE) == SCHEDULE.plateau_end(steps)
    assert plan.spread(4) == {round(steps * turn / 4) for turn in range(1, 5)} - {0}
    assert plan.phase_of(steps, [0.93]) == 1


@pytest.mark.parametrize("seed", range(20))
def test_revisions_leave_the_past_alone_and_the_rate_continuous(seed):
    rng = random.Random(seed)
    plan = Plan(rng.randrange(20, 200))

    def seen_at(step):
        due = (step in plan.spread(5), step == plan.plateau_end(SCHEDULE))
        return plan.rate(SCHEDULE, step), plan.phase_of(step, [0.5, 0.9]), *due

    history = []
    while (step := len(history) + 1) <= plan.steps:
        history.append(seen_at(step))
        if step < plan.steps and rng.random() < 0.1:
            plan.revise(step, step + max(1, round((plan.steps - step) * rng.uniform(0.6, 1.4))))
    plan = Plan.from_record(plan.as_record())
    assert history == [seen_at(step) for step in range(1, plan.steps + 1)]

    rates, phases, validated, saved = zip(*history, strict=True)
    assert sum(saved) == 1 and validated[-1] and sum(validated) <= 5 and list(phases) == sorted(phases)
    assert plan.progress(plan.steps) == pytest.approx(1) and min(rates) > 0
    for step, (before, after) in enumerate(pairwise(rates), 1):
        assert abs(after - before) <= 13 * (plan.progress(step + 1) - plan.progress(step - 1))  # the warm-up's slope


def test_the_time_allows_for_the_phases_and_a_batch_ramp():
    plan = Plan(1, step_seconds=[1.0, 3.0])
    assert plan.steps_within(120, 0, [0.9], TrainSettings()) == 100  # 90 steps of 1 s, and 10 of 3 s
    ramp = TrainSettings(batch_size=8, first_batch_size=4, ramp_steps=20)
    assert plan.steps_within(100, 0, [], ramp) == 110
    assert plan.steps_within(-5, 0, [], ramp) == 1


def paced(step_seconds, timed_as, budget=10.0):
    """The time that a run takes if a step that begins at `now` takes `step_seconds(now)`, and its plan."""
    plan = Plan(int(budget / timed_as), step_seconds=[timed_as])
    state, dist = SimpleNamespace(step=0, train_seconds=0.0), DistContext()
    trainer = SimpleNamespace(
        state=state, dist=dist, phases=Mock(starts=[]), seconds_so_far=lambda: state.train_seconds
    )
    pacing = Pacing(
        SimpleNamespace(
            plan=plan,
            trainer=trainer,
            dist=dist,
            settings=SimpleNamespace(train=TrainSettings(time=budget)),
            epochs=SimpleNamespace(limit=lambda: None, event_fields=lambda budget: {}),
            folder=Mock(read=dict),
            logger=Mock(),
        )
    )
    pacing.on_train_start(trainer)
    while state.step < plan.steps:
        state.step += 1
        state.train_seconds += step_seconds(state.train_seconds)
        if pacing.should_sync(state.step):
            pacing.on_sync(trainer)
    return state.train_seconds, plan


@pytest.mark.parametrize("timed_as", [0.001, 0.005, 0.05])
@pytest.mark.parametrize("slowdown", [0.2, 4, 12])
@pytest.mark.parametrize("when", [0, 3, 9, 9.7])
def test_a_budget_holds_whenever_the_speed_changes(timed_as, slowdown, when):
    seconds, _ = paced(lambda now: 0.005 * (slowdown if now >= when else 1), timed_as)
    assert 9.8 <= seconds <= 10.05


@pytest.mark.parametrize("seed", range(5))
def test_a_budget_holds_through_noise_and_one_long_stall(seed):
    rng = random.Random(seed)
    stall_at = rng.uniform(0, 5)
    seconds, _ = paced(lambda now: 4.0 if stall_at <= now < stall_at + 0.02 else rng.uniform(0.001, 0.02), 0.01)
    assert 9.8 <= seconds <= 10


def test_a_steady_machine_keeps_its_plan():
    assert len(paced(lambda now: 0.005, 0.005)[1].revisions) <= 1


def test_a_pause_that_is_longer_than_the_budget_leaves_the_run_whole():
    pauses = iter([60.0])
    seconds, plan = paced(lambda now: next(pauses, 0.005) if now >= 1 else 0.005, 0.005)
    assert 9.8 <= seconds <= 10 and plan.steps > 1800


def test_ranks_that_began_at_different_times_revise_alike():
    def plan_of(own_head_start):
        plan, state = Plan(1000, step_seconds=[0.01]), SimpleNamespace(step=0, train_seconds=own_head_start)
        dist = SimpleNamespace(is_main=False, gather=lambda _: [[0.2 + 0.02 * state.step]])  # the main rank's clock
        trainer = SimpleNamespace(state=state, dist=dist, phases=Mock(starts=[]))
        epochs = SimpleNamespace(limit=lambda: None, event_fields=lambda budget: {})
        settings = SimpleNamespace(train=TrainSettings(time=10))
        pacing = Pacing(
            SimpleNamespace(plan=plan, trainer=trainer, dist=dist, settings=settings, epochs=epochs, logger=Mock())
        )
        pacing.on_train_start(trainer)
        state.step = 20
        pacing.on_sync(trainer)
        return plan

    assert plan_of(0.0) == plan_of(0.2) and plan_of(0.0).revisions
