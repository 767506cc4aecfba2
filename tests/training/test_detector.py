"""The detector on made-up curves."""

import json
import math
import random
from collections import defaultdict
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.parallel.context import DistContext
from stoker.training.callbacks.checkpoint import fallbacks
from stoker.training.guard.rollback_log import Rollback, RollbackLog
from stoker.training.guard.spike_detector import LAG, SpikeDetector
from stoker.training.settings import GuardSettings, TrainSettings

GUARD = GuardSettings()
seeds = st.integers(0, 2**32)


def curve(seed, noise=0.03, steps=500, rare=0.0):
    """A falling loss and a steady norm. `rare` is the share of batches from a much harder source."""
    rng = random.Random(seed)
    hard = [math.floor((step + 1) * rare) > math.floor(step * rare) for step in range(steps)]
    return [
        (
            (3 + 4 * math.exp(-step / 30) + 4 * hard[step]) * rng.lognormvariate(0, noise),
            (1 + 4 * hard[step]) * rng.lognormvariate(0, 3 * noise),
        )
        for step in range(steps)
    ]


def harm_from(start):
    return lambda step: 1.0 if step > start else 0.0


def first_alarm(records, harm=lambda step: 1.0, detector=None, checks=None):
    """`harm` gives the rise in loss that a check finds at a step. By default any suspicion is confirmed."""
    detector, seen = detector or SpikeDetector(), defaultdict(lambda: records[0][0])
    for record in records:
        seen[detector.step + 1] = record[0]
        alarm = detector.observe(*record, GUARD.tolerance, GUARD.patience)
        if not alarm and detector.suspicion and detector.suspicion.due == detector.step:
            losses = [loss + harm(detector.step) for _, loss in detector.suspicion.references]
            losses += [seen[step] - harm(step) + harm(detector.step) for step in detector.suspicion.block]
            alarm = detector.check(losses, GUARD.tolerance, GUARD.patience)
            if checks is not None:
                checks.append(detector.step)
        if alarm:
            return alarm
    return None


@given(seeds, st.floats(0, 0.2), st.sampled_from([0, 0.01, 0.05, 0.1]))
def test_healthy_curves_raise_no_alarm(seed, noise, rare):
    assert first_alarm(curve(seed, noise, rare=rare)) is None


@pytest.mark.parametrize("share", [0.2, 0.25, 1 / 3, 0.45, 0.5, 0.55, 0.8])
def test_batches_of_one_from_very_different_sources_raise_no_alarm(share):
    assert all(first_alarm(curve(seed, rare=share)) is None for seed in range(5))


@given(st.integers(10, 40), st.floats(2.5, 8))
def test_an_easy_text_is_no_collapse(middle, width):
    assert first_alarm([(5.7 / (1 + math.exp((step - middle) / width)), 1.0) for step in range(100)]) is None


@given(seeds)
def test_overflows_in_fp16_raise_no_alarm(seed):
    records = [(loss, None if step < 15 or step % 50 < 8 else norm) for step, (loss, norm) in enumerate(curve(seed))]
    assert first_alarm(records) is None


def test_overflows_that_never_end_raise_the_alarm():
    alarm = first_alarm([(loss, None if step >= 100 else norm) for step, (loss, norm) in enumerate(curve(0))])
    assert alarm.kind == "non-finite" and alarm.step < 150


@given(seeds, st.integers(100, 400), st.sampled_from([(9.0, 1.0), (0.01, 1.0), (3.2, 100.0), (math.nan, math.inf)]))
def test_lasting_trouble_is_dated_and_a_single_bad_step_passes(seed, start, bad):
    records = curve(seed)
    assert first_alarm([*records[:start], bad, *records[start:]]) is None
    alarm = first_alarm(records[:start] + [bad] * 20)
    assert alarm.kind == ("non-finite" if math.isnan(bad[0]) else "spike")
    assert alarm.last_good_step < start and (alarm.first_step, alarm.step) == (start + 1, start + GUARD.patience)


@given(seeds, st.floats(0.01, 0.6), st.floats(1, 1e4), st.floats(1, 1e4))
def test_hard_batches_that_do_no_harm_raise_no_alarm_and_cost_few_checks(seed, share, higher, steeper):
    rng, checks = random.Random(seed), []
    hard = [rng.random() < share for _ in range(1000)]
    records = [
        (loss / 1000 * (higher if is_hard else 1), norm * (steeper if is_hard else 1))
        for (loss, norm), is_hard in zip(curve(seed, steps=1000), hard, strict=True)
    ]
    assert first_alarm(records, lambda step: 0.0, checks=checks) is None
    assert len(checks) <= 20


@given(seeds, st.floats(0.2, 10))
def test_harm_that_passes_by_itself_raises_no_alarm(seed, peak):
    def harm(step):
        return peak * 0.85 ** (step - 200) if step > 200 else 0.0

    records = [(loss + harm(step), norm) for step, (loss, norm) in enumerate(curve(seed, 0.01), 1)]
    assert first_alarm(records, harm) is None


@given(seeds, st.integers(0, 60))
def test_harm_that_is_slow_to_show_is_traced_to_the_first_bad_batch(seed, delay):
    records = curve(seed, steps=200) + [(3.0, 100.0)] * 200
    assert first_alarm(records, harm_from(200 + delay)).first_step == 201


@given(seeds, st.sampled_from([0.0, 9.0]))
def test_a_block_of_other_data_raises_the_alarm_unless_the_model_gains_from_it(seed, loss):
    records = curve(seed, steps=200) + [(loss, 1.0)] * 30
    assert first_alarm(records, lambda step: 0.0).first_step == 201
    assert first_alarm(records, lambda step: -0.5 if step > 200 else 0.0) is None


@given(seeds, st.floats(0.002, 0.01))
def test_a_slow_climb_is_caught(seed, slope):
    records = [(loss + slope * max(0, step - 250), norm) for step, (loss, norm) in enumerate(curve(seed, 0.01, 600))]
    alarm = first_alarm(records)
    assert alarm.kind == "divergence" and slope * (alarm.step - 250) < 0.5
    assert slope * (alarm.last_good_step - 250) < 0.1


@given(seeds, st.floats(0.002, 0.05), st.integers(1, 40), st.sampled_from([0, 50, 400]))
def test_pruning_leaves_a_checkpoint_near_any_rollback(seed, slope, every, depth):
    detector, saved = SpikeDetector(), []
    for step, (loss, norm) in enumerate(curve(seed, 0.01, 1600), 1):
        if alarm := first_alarm([(loss + slope * max(0, step - 1200), norm)], detector=detector):
            break
        if step % every == 0:
            saved = sorted({*fallbacks([*saved, step], detector.last_safe_step() - depth), step})
    assert len(saved) <= 3 and 0 <= alarm.last_good_step - depth - saved[0] < 2 * (depth + every) + 400


@given(seeds, st.integers(60, 160))
def test_a_restart_changes_no_decision(seed, cut):
    records = curve(seed, steps=100) + [(9.0, 1.0)] * 100
    harm = harm_from(130)
    detector = SpikeDetector()
    early = first_alarm(records[:cut], harm, detector)
    restarted = SpikeDetector.from_state(json.loads(json.dumps(asdict(detector), allow_nan=False)))
    assert (early or first_alarm(records[cut:], harm, restarted)) == first_alarm(records, harm)


def test_a_state_with_limits_on_the_norm_and_no_reference_batches_goes_on():
    detector, records = SpikeDetector(), curve(0, steps=200)
    first_alarm(records[:100], detector=detector)
    state = {key: value for key, value in asdict(detector).items() if "references" not in key and key != "suspicion"}
    state["limits"] = [4.0] * LAG
    assert first_alarm(records[100:], detector=SpikeDetector.from_state(state)) is None
    assert first_alarm([(9.0, 1.0)] * 20, detector=SpikeDetector.from_state(state)).first_step == 101


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 60)), max_size=6))
def test_batches_step_over_every_skipped_range(tmp_path_factory, ranges):
    train = TrainSettings(batch_size=8, first_batch_size=2, ramp_steps=9)
    path = tmp_path_factory.getbasetemp() / "guard.json"
    RollbackLog(path, train, DistContext()).store(
        [Rollback("spike", 1, 0, 1.0, 0, first, first + size) for first, size in ranges]
    )
    ledger, cursor = RollbackLog(path, train, DistContext()), 0
    for step in range(1, 60):
        for first, size in sorted(ranges):
            if first < cursor + train.batch_at(step) and cursor < first + size:
                cursor = first + size
        assert ledger.first_sample(step) == cursor
        cursor += train.batch_at(step)
