"""How near today's numbers must be to the released ones: as near as fp32 stays from one CPU to another."""

import pytest

TOLERANCE = {"loss": 1e-4, "val_loss": 1e-4, "grad_norm": 1e-3, "lr": 1e-6, "reward": 1e-6}


def assert_same_training(actual, expected):
    for measure, values in expected.items():
        assert actual[measure] == pytest.approx(values, rel=TOLERANCE[measure], abs=1e-6), measure
