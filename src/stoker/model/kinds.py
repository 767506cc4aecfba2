from stoker.model.spec import Experts  # OLD
from stoker.model.spec import parse_pattern as pattern

Mixer, FeedForwardKind = "mixers", "feed_forwards"
__all__ = ["Experts", "pattern"]
