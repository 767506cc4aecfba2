"""How the engine batches and caches."""

from typing import Literal

from pydantic import Field

from stoker.config import Section, Size


class EngineSettings(Section):
    max_sequences: int = Field(256, gt=0, le=4096)  # that run at once; the rest wait
    step_tokens: Size = Field(0, ge=0)  # computed in one step; 0: 8,192 on a CUDA GPU and 2,048 elsewhere
    context: Size = Field(0, ge=0)  # the most tokens of a prompt and its completion; 0: the model's
    cache_tokens: Size = Field(0, ge=0)  # 0: room for every sequence at full length, as far as memory allows
    cache_bits: Literal[0, 8, 16] = 0  # 16: keys and values as the model computes them; 0: as the model was saved
    block_size: int = Field(16, gt=0, le=1024)
    prefix_cache: bool = True
    cuda_graphs: bool = True
    overlap: bool | None = None  # plan a step while the one before it runs; None: on a CUDA GPU, without a draft
    sampling_defaults: bool = True  # use the model's own where a request gives none
    draft_tokens: int = Field(4, gt=0, le=32)
