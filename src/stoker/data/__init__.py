"""Token shards: writing them from text, and drawing training samples from them."""

from stoker.data.dataset import Dataset, is_prepared
from stoker.data.preparation import DataSettings, PrepareResult, RawText, prepare, write_dataset
from stoker.data.sampler import Sampler
from stoker.data.shards import TokenStream

__all__ = [
    "DataSettings",
    "Dataset",
    "PrepareResult",
    "RawText",
    "Sampler",
    "TokenStream",
    "is_prepared",
    "prepare",
    "write_dataset",
]
