"""Small random models of each family, with that family's kind of tokenizer, as transformers saves them."""

import json
import shutil
from functools import cache
from itertools import count

import pytest
import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, processors

from stoker.checkpoint.bundle import Bundle, write_bundle
from stoker.model import parameter_table
from stoker.quant import Quantization, mark_outliers
from stoker.tokenizer import train_bpe
from support import prose, random_weights, small_spec

SIZES = {
    "vocab_size": 420,  # more than the tokenizers have, as in Qwen
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
GPT2_SIZES = {"vocab_size": 420, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 16, "mlp_only_layers": [0]}
# The model's type, the style of its tokenizer and template, and its settings.
MODELS = {
    "gpt2": ("gpt2", "gpt2", {}),
    "llama2": ("llama", "llama2", {"num_key_value_heads": 4}),
    "llama3": ("llama", "llama3", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "head_dim": 16}),
    "llama-attention-bias": ("llama", "llama3", {"attention_bias": True}),
    "llama-mlp-bias": ("llama", "llama3", {"mlp_bias": True}),
    "mistral": ("mistral", "mistral", {"sliding_window": None, "head_dim": 16}),
    "mistral-window": ("mistral", "llama2", {"sliding_window": 5}),
    "qwen2": ("qwen2", "qwen", {"sliding_window": 5, "tie_word_embeddings": True}),  # which is not switched on
    "qwen2-window": ("qwen2", "qwen", WINDOW | {"max_window_layers": 0}),
    "qwen3": ("qwen3", "qwen", {"head_dim": 16}),
}
BEYOND_DENSE = {
    "mixtral": ("mixtral", "mistral", {"num_local_experts": 4, "sliding_window": 5}),
    "qwen3-moe": ("qwen3_moe", "qwen", QWEN_EXPERTS),
    "mamba": ("mamba", "gpt2", {"state_size": 4, "time_step_rank": 3, "intermediate_size": 96}),
    "mamba2": ("mamba2", "gpt2", {"state_size": 4, "num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 8}),
}
FROM_PLUGINS = {
    "starcoder2": ("starcoder2", "gpt2", {"sliding_window": 5, "norm_epsilon": 1e-2, "intermediate_size": 64}),
    "phi3": ("phi3", "gpt2", {"pad_token_id": None, "intermediate_size": 64}),
    "smollm3": ("smollm3", "gpt2", {"no_rope_layers": [1, 0], "pad_token_id": None, "intermediate_size": 64}),
    "ernie4_5": ("ernie4_5", "gpt2", {"head_dim": 16, "intermediate_size": 64}),
}

# Each template uses what the published ones of its family use.
LLAMA2 = """\
{% set briefed = messages[0]['role'] == 'system' %}
{% for turn in (messages[1:] if briefed else messages) %}
  {% set brief = '<<SYS>>\\n' ~ messages[0]['content'] ~ '\\n<</SYS>>\\n\\n' if briefed and loop.first else '' %}
  {% if turn['role'] == 'user' %}
    {{- bos_token + '[INST] ' + (brief + turn['content']).strip() + ' [/INST]' -}}
  {% else %}
    {{- ' ' + turn['content'].strip() + ' ' + eos_token -}}
  {% endif %}
{% endfor %}"""
LLAMA3 = """\
{{ bos_token }}
{%- if tools is not none %}Tools: {{ tools | tojson(indent=4) }}{% endif %}
{%- for turn in messages %}
<|start_header_id|>{{ turn.role }}<|end_header_id|>

{{ turn.content | trim }}<|eot_id|>
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"""
MISTRAL = """\
{%- set brief = messages | selectattr('role', 'equalto', 'system') | map(attribute='content') | join %}
{{- bos_token }}
{%- for turn in messages | rejectattr('role', 'equalto', 'system') %}
  {%- if (turn.role == 'user') != (loop.index is odd) %}{{ raise_exception('Roles must alternate.') }}{% endif %}
  {%- if turn.role == 'user' %}
    {{- '[INST] ' + (brief + '\\n\\n' if brief and loop.last else '') + turn.content + '[/INST]' }}
  {%- else %}
    {{- ' ' + turn.content | trim + eos_token }}
  {%- endif %}
{%- endfor %}"""
QWEN = """\
{%- set seen = namespace(question=-1) %}
{%- for turn in messages %}{% if turn.role == 'user' %}{% set seen.question = loop.index0 %}{% endif %}{% endfor %}
{%- for turn in messages %}
  {{- '<|im_start|>' + turn.role + '\\n' }}
  {%- if turn.role == 'assistant' %}
    {%- if loop.index0 > seen.question %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}
    {%- generation %}{{ turn.content.split('</think>')[-1].lstrip('\\n') }}{% endgeneration %}
  {%- else %}
    {{- turn.content }}
  {%- endif %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\\n' }}
  {%- if enable_thinking is defined and not enable_thinking %}{{ '<think></think>' }}{% endif %}
{%- endif %}"""


@pytest.fixture(scope="session")
def pieces(tmp_path_factory):
    """A SentencePiece model in Llama 2's manner."""
    prefix = tmp_path_factory.mktemp("pieces") / "tokenizer"
    options = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options |= {"model_type": "bpe", "vocab_size": 400, "minloglevel": 2, "num_threads": 1}
    lines = iter(prose(0, 300).splitlines())
    sentencepiece.SentencePieceTrainer.Train(sentence_iterator=lines, model_prefix=prefix, **options)
    return prefix.with_suffix(".model")


@pytest.fixture(scope="session")
def their_tokenizer(pieces):
    ours = train_bpe([prose(0, 99)], 320, True)
    model = ours.parts()["model"]
    bpe = {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}

    @cache
    def make(style):
        if style == "gpt2":
            return transformers.GPT2Tokenizer(**bpe)
        if style == "qwen":
            tokenizer = transformers.Qwen2Tokenizer(**bpe, chat_template=QWEN)
            tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
            tokenizer.add_tokens(["<think>", "</think>"])
        elif style == "llama3":
            backend = Tokenizer.from_str(ours.definition)
            backend.add_special_tokens(["<|begin|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"])
            backend.post_processor = processors.TemplateProcessing("<|begin|> $A", None, [("<|begin|>", 320)])
            named = {"bos_token": "<|begin|>", "eos_token": "<|eot_id|>"}
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=LLAMA3, **named)
        else:
            options = {"add_bos_token": True, "chat_template": LLAMA2 if style == "llama2" else MISTRAL}
            tokenizer = transformers.LlamaTokenizer.from_pretrained(pieces.parent, **options)
            if style == "mistral":
                tokenizer.add_special_tokens({"extra_special_tokens": ["[INST]", "[/INST]"]})
        return tokenizer

    return make


@pytest.fixture(scope="session")
def saved(their_tokenizer, tmp_path_factory):
    """The folder of one of MODELS. Tests must not change it."""

    @cache
    def save(name, sharded=False):
        family, style, settings = (MODELS | BEYOND_DENSE | FROM_PLUGINS)[name]
        tokenizer, folder = their_tokenizer(style), tmp_path_factory.mktemp(name)
        ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
        sizes = GPT2_SIZES if family == "gpt2" else SIZES
        config = transformers.AutoConfig.for_model(family, **sizes | ids | settings)
        torch.manual_seed(0)  # the same model, whichever test asks first and in whichever way
        model = transformers.AutoModelForCausalLM.from_config(config)
        generator = torch.Generator().manual_seed(1)
        for weight in model.parameters():  # zeros and ones would hide a misplaced tensor
            weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
        if style in ("qwen", "llama3"):
            model.generation_config.eos_token_id = [tokenizer.eos_token_id, 0]
        model.save_pretrained(folder, max_shard_size="20KB" if sharded else "1GB")
        tokenizer.save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def edited(saved, tmp_path):
    """A copy of a saved model. Each keyword names a JSON file and gives changes to it; None removes a key."""

    def edit(name, sharded=False, **files):
        folder = shutil.copytree(saved(name, sharded), tmp_path / "edited")
        for stem, changes in files.items():
            path = folder / f"{stem}.json"
            record = (json.loads(path.read_text()) if path.exists() else {}) | changes
            path.write_text(json.dumps({k: v for k, v in record.items() if v is not None or k not in changes}))
        return folder

    return edit


@pytest.fixture(params=MODELS)
def each_model(request):
    return request.param


@pytest.fixture(scope="session")
def usual_tokenizer():
    return train_bpe([prose(0, 99)], 320, True)


@pytest.fixture
def made(usual_tokenizer, tmp_path):
    """The folder of a random model of one of SPECS, rounded as `quantization` says. No group divides its `hidden`."""
    numbers = count()

    def make(name="qk-norm", tokenizer=usual_tokenizer, quantization=None, **changes):
        sizes = {"vocab_size": tokenizer.vocab_size, "context": 64, "width": 64, "hidden": 160}
        spec = small_spec(name, **sizes | changes).quantized(Quantization.parse(quantization or {}))
        weights = random_weights(spec)
        for key, info in parameter_table(spec).items():
            weights[key] *= 0.5 if info.role == "matrix" else 1
            if info.packing:
                marks, columns = None, info.shape[1]
                if info.packing.outliers:
                    marks = mark_outliers(2 * torch.arange(info.packing.layout(columns).outliers), columns)
                    weights[key.replace(".weight", ".outliers")] = marks
                weights[key] = info.packing.pack(weights[key], marks=marks)
        folder = tmp_path / f"model-{next(numbers)}"
        write_bundle(Bundle(spec, weights, tokenizer), folder)
        return folder

    return make
