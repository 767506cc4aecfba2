"""Old names, until their users have moved to `context`."""

from stoker.parallel.context import DistContext, fake_process_group

pretended = fake_process_group
lone_group = DistContext().connected
