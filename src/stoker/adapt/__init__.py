"""An adapter's weights beside its base's: making new ones, and merging the two."""

from stoker.adapt.merging import Merged, fingerprint
from stoker.adapt.starting import new_adapter
from stoker.adapt.tokens import untrained_tokens

__all__ = ["Merged", "fingerprint", "new_adapter", "untrained_tokens"]
