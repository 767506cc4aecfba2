"""A Hugging Face family as a plug-in: StarCoder2, which is Llama with LayerNorm, biases and an ungated GELU.

    stoker generate bigcode/starcoder2-3b --prompt "def fibonacci(" --plugin examples/family.py
    stoker train src/ --from bigcode/starcoder2-3b --out runs/coder --plugin examples/family.py
    stoker export runs/coder --out coder-hf --plugin examples/family.py

The run holds an ordinary Stoker model, so `generate`, `eval` and `serve` open it without the plug-in.
"""

import stoker
from stoker.plugin import ROTARY, LlamaLike, UnsupportedError


@stoker.register("family", "starcoder2")  # the `model_type` in its config.json
class StarCoder2(LlamaLike):
    architecture = "Starcoder2ForCausalLM"

    # The specs that it expresses. An export refuses any other setting that is not at its default.
    fixed = {"norm": "layernorm", "bias": True}
    options = (*ROTARY, "window")
    activations = ("gelu",)

    # Its config.json: the key for each setting, and what transformers assumes for a key that is absent.
    keys = LlamaLike.keys | {"norm_eps": "norm_epsilon"}
    defaults = {"num_key_value_heads": 2, "tie_word_embeddings": True}

    # Its modules, where they are not Llama's. peft uses the same names.
    tensors = LlamaLike.tensors | {"feed_forward.up": ["mlp.c_fc"], "feed_forward.down": ["mlp.c_proj"]}

    def read_config(self, config: dict) -> dict:
        if not config.get("use_bias", True):
            raise UnsupportedError("biases in its norms alone (use_bias is false)")
        return super().read_config(config)
