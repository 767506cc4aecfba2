"""OLD FORM."""

from stoker.optim.shards import shard_frozen

hold = shard_frozen
