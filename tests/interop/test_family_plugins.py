"""A user's family goes through the same door as Stoker's own, with transformers and peft as the oracles."""

import json
import re
import runpy
import shutil
from types import SimpleNamespace
from unittest.mock import ANY

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import stoker
from interop.test_families import IDS, assert_same_logits, their_logits
from stoker import StokerError
from stoker.checkpoint.bundle import Bundle, LazyWeights
from stoker.interop import open_model, read_spec
from stoker.interop.families import all_families, export_obstacle, gguf_obstacle
from stoker.interop.families.llama import Llama, LlamaLike
from stoker.model import AdapterSettings, ModelSpec, parameter_count, parameter_table
from stoker.registry import FAMILIES, MIXERS
from stoker.training.pretrained import Base
from support import ROOT, assert_near, only_in_test_all, run_cli, small_spec

EXAMPLE = ROOT / "examples" / "family.py"
ON_CPU = {"train.device": "cpu", "train.batch_size": 2, "base.compare": False, "eval.samples": 0}


class Phi3(LlamaLike):
    """Its matrices are fused."""

    architecture = "Phi3ForCausalLM"
    tensors = LlamaLike.tensors | {"mixer.qkv": ["self_attn.qkv_proj"], "feed_forward.up": ["mlp.gate_up_proj"]}

    def write_config(self, spec):
        return super().write_config(spec) | {"pad_token_id": None}  # the class assumes a row that may not exist


class Ernie(LlamaLike):
    """Its rotation pairs neighbours, so the rows of Q and K are in another order."""

    architecture = "Ernie4_5ForCausalLM"

    def export_weight(self, name, weight, spec):
        return self._reordered(name, weight, spec, (2, spec.head_size // 2))

    def import_weight(self, name, weight, spec):
        return self._reordered(name, weight, spec, (spec.head_size // 2, 2))

    def _reordered(self, name, weight, spec, halves):
        if ".qkv." not in name:
            return weight
        rotated = sum(spec.qkv_widths[:2])
        qk = weight[:rotated].unflatten(0, (-1, *halves)).transpose(1, 2).flatten(0, 2)
        return torch.cat([qk, weight[rotated:]])


class SmolLM3(LlamaLike):
    """Some of its layers have no rotary positions."""

    architecture = "SmolLM3ForCausalLM"
    options = (*LlamaLike.options, "per_layer.rotary")

    def read_config(self, config):
        return super().read_config(config) | {"per_layer": [{"rotary": bool(on)} for on in config["no_rope_layers"]]}

    def write_config(self, spec):
        rotary = [int(layer.rotary) for layer in spec.layer_specs]
        return super().write_config(spec) | {"no_rope_layers": rotary, "pad_token_id": None}


@pytest.fixture
def unregister():
    """Removes the families that the test has registered, as its end does too."""

    def remove():
        for name in FAMILIES.plugins():
            del FAMILIES._parts[name]

    yield remove
    remove()


@pytest.fixture(params=["starcoder2", "phi3", "ernie4_5", "smollm3"])
def family(request, unregister):
    if request.param == "starcoder2":
        runpy.run_path(str(EXAMPLE))
    else:
        stoker.register("family", request.param)({"phi3": Phi3, "ernie4_5": Ernie, "smollm3": SmolLM3}[request.param])
    return request.param


def model_type(folder):
    return json.loads((folder / "config.json").read_text())["model_type"]


def test_it_loads_generates_and_exports_as_in_transformers(family, saved, tmp_path, caplog):
    folder, theirs = saved(family), AutoModelForCausalLM.from_pretrained(saved(family))
    assert_same_logits(folder)
    assert parameter_count(read_spec(folder)) == theirs.num_parameters()
    prompt, known = IDS[:20], open_model(folder).tokenizer.vocab_size
    (ours,) = stoker.Engine(folder, device="cpu").generate([prompt], max_tokens=4, temperature=0)
    greedy = theirs(torch.tensor([prompt + ours.tokens])).logits[0, len(prompt) - 1 : -1, :known].argmax(-1)
    assert ours.tokens == greedy.tolist()

    out = stoker.export(folder, tmp_path / "out")
    assert model_type(out) == family
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (out, folder)), atol=0, rtol=0)
    assert_near(their_logits(out), their_logits(folder), 1e-6)
    assert not [record for record in caplog.records if record.name == "stoker"]


def test_a_lora_goes_to_peft_and_back_and_its_run_opens_without_the_plugin(family, saved, story, tmp_path, unregister):
    settings = ON_CPU | {"adapter.kind": "lora", "adapter.targets": "q,v,up", "optimizer.lr": 0.05}
    run = stoker.train(story, tmp_path / "run", base=saved(family), steps=2, settings=settings)
    expected = stoker.load(run, device="cpu").logits(IDS)
    assert (expected - their_logits(saved(family))).abs().max() > 0.1
    adapter = stoker.export(run, tmp_path / "peft", format="peft")
    theirs = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(saved(family)), adapter)
    assert_near(theirs(torch.tensor([IDS])).logits[0], expected, 1e-5)
    assert_same_logits(adapter, expected)

    unregister()
    assert_same_logits(run, expected)
    for needs_it in (saved(family), adapter):
        with pytest.raises(StokerError, match=f"the family '{family}', pass that file as --plugin"):
            stoker.load(needs_it)
    if family in ("starcoder2", "smollm3"):
        with pytest.raises(StokerError, match=r"no transformers class.*--plugin"):
            stoker.export(run, tmp_path / "hf")
    else:
        assert model_type(stoker.export(run, tmp_path / "hf")) == "llama"
        assert_near(their_logits(tmp_path / "hf"), expected, 1e-5)


def test_packed_weights_keep_their_levels_under_its_names(family, saved, tmp_path):
    small = stoker.quantize(saved(family), tmp_path / "small", method="rtn", group=32, device="cpu")
    out = stoker.export(small, tmp_path / "out")
    assert model_type(out) == family
    assert_same_logits(out, stoker.load(small, device="cpu").logits(IDS))


def test_a_plugin_takes_the_place_of_remote_code(edited, unregister):
    folder = edited("phi3", config={"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}})
    stoker.register("family", "phi3")(Phi3)
    assert open_model(folder).family == "phi3"


def test_the_example_refuses_the_variant_that_it_cannot_read(edited, unregister):
    runpy.run_path(str(EXAMPLE))
    with pytest.raises(StokerError, match="use_bias is false"):
        open_model(edited("starcoder2", config={"use_bias": False}))


@pytest.mark.parametrize(
    ("declared", "said"),
    [
        ({"tensors": {"embedding": ["model.embed_tokens"], "head": ["lm_head"]}}, "no name for blocks.0.mixer_norm"),
        ({"tensors": Llama.tensors | {"mixer.qkv": ["q", "kv"]}}, "2 names for blocks.0.mixer.qkv.weight"),
        ({"keys": Llama.keys | {"widht": "hidden_size"}}, "widht"),
        (None, "must be a subclass"),
    ],
)
def test_a_family_that_breaks_the_contract_is_named(declared, said, edited, unregister):
    stoker.register("family", "mine")(type("Mine", (Llama,) if declared else (), declared or {}))
    with pytest.raises(StokerError, match=f"family 'mine'.*{said}"):
        open_model(edited("llama2", config={"model_type": "mine"}))


def test_an_option_that_the_model_gains_is_refused_until_a_family_takes_it_up():
    class Wider(ModelSpec):
        sinks: int = 0

    assert not export_obstacle(Wider()) and not gguf_obstacle(Wider())
    for obstacle in (export_obstacle, gguf_obstacle):
        assert obstacle(Wider(sinks=4)).endswith("cannot have model.sinks=4")


@pytest.mark.parametrize("format", ["hf", "gguf", "peft"])
@pytest.mark.parametrize(
    ("changes", "said"),
    [({"per_layer": [{"window": 4}, {}]}, "window in model.per_layer"), ({"mixers": "own"}, "model.mixers=own")],
)
def test_layers_that_no_family_has_are_refused_before_a_weight_is_read(
    changes, said, format, usual_tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setitem(MIXERS._parts, "own", type("Own", (MIXERS["attention"],), {}))
    spec = small_spec("llama", **changes).adapted(AdapterSettings(kind="lora"))
    weights = LazyWeights(parameter_table(spec), lambda name: pytest.fail(f"{name} was read"))
    model = SimpleNamespace(to_bundle=lambda: Bundle(spec, weights, usual_tokenizer))
    with pytest.raises(StokerError, match=f"cannot have {said}"):
        stoker.export(model, tmp_path / "new" / "out", format=format)
    assert not (tmp_path / "new").exists()


def test_a_run_cannot_change_the_layers_of_its_base(made, story, tmp_path):
    own = [{"window": 4}, {}]
    base = made(per_layer=own)
    for start in (base, made()):
        with pytest.raises(StokerError, match=r"its own model\.per_layer"):
            stoker.train(story, tmp_path / "run", base=start, steps=1, settings={"model.per_layer": [{"kv_heads": 1}]})
    assert Base(base).spec_for({"model": {"per_layer": own}}) == open_model(base).spec.model_dump() | {"init": ANY}


def test_the_core_names_no_family():
    names = "|".join({family.name for family in all_families()} | {"GPT-2"})
    core = ROOT / "src" / "stoker" / "interop"
    # GGUF's tokenizers have names of their own, some of which are those of families.
    for path in set(core.rglob("*.py")) - {*core.glob("families/*"), core / "gguf" / "vocabulary.py"}:
        assert not re.findall(rf"\b(?:{names})\b(?!\.cpp| 3's)", path.read_text(), re.IGNORECASE), path


@only_in_test_all
def test_every_command_takes_the_example(saved, story, tmp_path):
    base, run, plugin = shutil.copytree(saved("starcoder2"), tmp_path / "base"), tmp_path / "run", ["--plugin", EXAMPLE]
    refused = run_cli("generate", base)
    assert refused.returncode == 2 and "'starcoder2'" in refused.stderr and "--plugin" in refused.stderr
    for arguments in [
        ["generate", base, "--max-tokens", 2, *plugin],
        ["eval", base, "--text", story, *plugin],
        ["train", story, "--from", base, "--out", run, "--steps", 2, "--devices", 2, "--device", "cpu", *plugin],
        ["export", run, "--out", tmp_path / "hf", *plugin],
        ["generate", run, "--max-tokens", 2],
    ]:
        done = run_cli(*arguments)
        assert done.returncode == 0, done.stderr
    assert_same_logits(run, their_logits(tmp_path / "hf"))
