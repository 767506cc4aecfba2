"""Greedy output equals transformers' token for token, however the engine gets there."""

import pytest
import torch
import transformers

import stoker
from engine.small import ALPHABET, engine_of
from stoker.model import build
from stoker.tokenizer import train_char
from support import only_in_test_all

TEXTS = [
    "A steam engine is a heat engine that performs mechanical work using",
    "one, two, three, four, one, two, three, four, one,",
    "def fibonacci(n):\n",
]


def first_layers(model, layers):
    network = model.network
    draft = build(network.spec.model_copy(update={"layers": layers}), network.state_dict()).eval()
    return stoker.LanguageModel(draft, model.tokenizer)


def check_every_path(ours, theirs, prompts, tokens):
    options = {"do_sample": False, "max_new_tokens": tokens, "eos_token_id": None, "pad_token_id": 0}
    inputs = [torch.tensor([ids]) for ids in prompts]
    outputs = [theirs.generate(ids, attention_mask=torch.ones_like(ids), **options) for ids in inputs]
    expected = [output[0, -tokens:].tolist() for output in outputs]

    def check(engine, count=None):
        written = engine.generate(prompts[:count], temperature=0, max_tokens=tokens, ignore_end=True)
        assert [each.tokens for each in written] == expected[:count]
        return engine.stats()

    engine = engine_of(ours, context=64, step_tokens=10)
    assert check(engine, 1).cached_tokens == 0  # alone
    assert check(engine).cached_tokens > 0  # batched, in chunks, and on a prefix hit
    room = max(map(len, prompts)) + tokens + 8
    assert check(engine_of(ours, context=room, cache_tokens=room)).preemptions > 0
    assert check(engine_of(ours, "lookup", context=64)).generated_tokens == len(prompts) * tokens
    stats = check(engine_of(ours, first_layers(ours, ours.network.spec.layers - 1), context=64, draft_tokens=2))
    assert 0 < stats.accepted < stats.drafted


@only_in_test_all
@pytest.mark.parametrize("name", ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_models(name):
    try:
        source = "openai-community/gpt2" if name == "gpt2" else name
        theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"needs {name} from the Hugging Face hub: {error}")
    ours = stoker.load(name, precision="fp32")
    check_every_path(ours, theirs, [ours.tokenizer.encode(text) for text in TEXTS], 16)


@pytest.mark.parametrize(
    ("family", "extra"),
    [("llama", {}), ("mistral", {"sliding_window": 6}), ("qwen2", {}), ("qwen3", {"head_dim": 16})],
)
def test_small_random_models(family, extra, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "max_position_embeddings": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, vocab_size=60, **sizes, **heads, **extra)
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in theirs.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text(train_char([ALPHABET], False).definition)
    check_every_path(stoker.load(tmp_path, precision="fp32"), theirs, [list(range(13)), [5, 6, 7] * 3, [9, 8]], 20)
