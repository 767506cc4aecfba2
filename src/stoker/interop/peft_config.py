"""peft's adapter_config.json: which modules a LoRA adapts, and with what rank and scale."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from stoker.checkpoint.hf_records import read_json
from stoker.errors import StokerError

ADAPTER_CONFIG = "adapter_config.json"
MERGE_IT = "Save it as a whole model with peft's merge_and_unload(), and give that."

# The tensors show what these did, or they mattered only in training. Any other switch is a variant, such as DoRA.
_HARMLESS = {
    *("auto_mapping", "ensure_weight_tying", "fan_in_fan_out", "inference_mode", "init_lora_weights"),
    *("layers_pattern", "merge_weights", "runtime_config", "eva_config", "corda_config", "loftq_config"),
}
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # the other initialisations change its weights

_Positive = Annotated[float, Field(gt=0, strict=True, allow_inf_nan=False)]
_Modules = list[str] | re.Pattern[str]  # the ends of their names, or a pattern for the whole


class LoraConfig(BaseModel):
    """With peft's names and defaults."""

    base_model_name_or_path: str = ""
    revision: str | None = None  # of the base
    r: _Positive = 8
    lora_alpha: _Positive = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], _Positive] = {}
    alpha_pattern: dict[re.Pattern[str], _Positive] = {}
    target_modules: _Modules | None = None
    exclude_modules: _Modules = []
    modules_to_save: list[str] = []
    layers_to_transform: list[int] | int = []
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] = []  # a list is the embedding's

    def tokens_of(self, module: str) -> list[int]:
        """Those whose rows the adapter replaces in an embedding or a head."""
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices
        return next((tokens for end, tokens in indices.items() if _among([end], module)), [])

    def rank(self, module: str) -> float:
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str = "") -> float:
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        return float(alpha / self.rank(module) ** (0.5 if self.use_rslora else 1))

    def adapts(self, module: str, layer: int) -> bool | None:
        """Of a block's matrix. None: the file leaves it to peft's own lists."""
        targets, layers = self.target_modules, self.layers_to_transform
        if _among(self.exclude_modules, module) or any(f".{saved}." in f".{module}." for saved in self.modules_to_save):
            return False
        if targets is None or targets == re.compile("all-linear"):
            return None
        if isinstance(targets, list) and module not in targets and layers != []:
            return _among(targets, module) and layer in ([layers] if isinstance(layers, int) else layers)
        return _among(targets, module)


def _among(modules: _Modules, module: str) -> bool:
    if isinstance(modules, list):
        return any(f".{module}".endswith(f".{end}") for end in modules)
    return bool(modules.fullmatch(module))


def _first_match(patterns: dict[re.Pattern[str], float], module: str, default: float) -> float:
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", module))] if module else []
    return next((value for key, value in patterns.items() if any(key.fullmatch(module, at) for at in starts)), default)


def read_config(folder: Path, name: str) -> LoraConfig:
    file = folder / ADAPTER_CONFIG
    record: dict[str, Any] = {key: value for key, value in read_json(file).items() if value is not None}
    if record.get("peft_type") != "LORA" or record.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
        what = f"the type {record.get('peft_type')}, for the task {record.get('task_type')}"
        raise StokerError(f"{name} is an adapter of {what}. Of peft's, Stoker loads LORA for CAUSAL_LM.")
    switches = [key for key, value in record.items() if value and isinstance(value, bool | list | dict)]
    variants = [key for key in switches if key not in _HARMLESS and key not in LoraConfig.model_fields]
    if variants := variants + (["init_lora_weights"] if record.get("init_lora_weights") not in _KEEP_THE_BASE else []):
        what = f"{variants[0]}={record[variants[0]]}"
        raise StokerError(f"{name} is a LoRA with {what}, which Stoker's does not compute. {MERGE_IT}")
    try:
        config = LoraConfig.model_validate(record)
    except ValidationError as error:
        fault = error.errors()[-1]
        key = str(fault["loc"][0])
        raise StokerError(f"{file} has {key}={record[key]!r}. {fault['msg']}.") from None
    if not config.base_model_name_or_path:
        raise StokerError(f"{name} is an adapter that names no base. Set base_model_name_or_path in {file}.")
    return config
