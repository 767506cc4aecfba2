"""Moved."""

# ruff: noqa
from stoker.training.pretrained import repair_base, with_stored_base as kept_base


def mend_base(run, settings, device, start=None):
    if settings.adapter:
        if start is None:
            from stoker.training.base import open_start

            start = open_start(settings)
        repair_base(run, settings, device, start)
