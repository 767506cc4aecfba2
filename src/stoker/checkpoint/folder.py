"""OLD FORM."""

from stoker.checkpoint.atomic import *  # noqa: F403
