"""Token shards: writing them from text, and drawing training samples from them. The writing half loads on first use."""

from typing import TYPE_CHECKING

from stoker.data.dataset import Dataset, is_prepared
from stoker.data.inputs import RawText, only_prepared
from stoker.data.sampler import Sampler
from stoker.data.settings import DataSettings
from stoker.data.shards import TokenStream
from stoker.startup import lazy_names

if TYPE_CHECKING:
    from stoker.data.preparation import PrepareResult, prepare, show
    from stoker.data.writing import write_dataset
else:
    __getattr__ = lazy_names(
        __name__,
        {"PrepareResult": "preparation", "prepare": "preparation", "show": "preparation", "write_dataset": "writing"},
    )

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
