"""Token shards: writing them from text, and drawing training samples from them."""

from stoker.data.dataset import Dataset, is_prepared
from stoker.data.inputs import RawText, only_prepared
from stoker.data.preparation import PrepareResult, prepare, show
from stoker.data.sampler import Sampler
from stoker.data.settings import DataSettings
from stoker.data.shards import TokenStream
from stoker.data.writing import write_dataset

__all__ = [
    "DataSettings",
    "Dataset",
    "PrepareResult",
    "RawText",
    "Sampler",
    "TokenStream",
    "is_prepared",
    "only_prepared",
    "prepare",
    "show",
    "write_dataset",
]
