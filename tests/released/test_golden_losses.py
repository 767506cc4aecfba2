"""Each way of training takes the steps that it took in version 0.1.0."""

import json

import pytest

from released import cases
from released.comparing import assert_same_training

GOLDEN = json.loads(cases.GOLDEN.read_text())


@pytest.mark.parametrize("way", cases.WAYS)
def test_golden_losses(stored, way):
    assert_same_training(cases.train_briefly(way, "run"), GOLDEN[way])
