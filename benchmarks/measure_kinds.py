"""Each kind of adapter on a real model.

    python benchmarks/measure_kinds.py FOLDER [KIND...]

SmolLM2-135M learns Tiny Shakespeare with the default settings of each kind, and is scored on its end. The LoRA then
goes to peft, and one that peft has trained comes back.
"""

import os
import sys
from pathlib import Path

import peft
import torch
import transformers

import stoker
from stoker.interop import open_model
from stoker.model import frozen_table, trained_count

BASE, CONTEXT = "HuggingFaceTB/SmolLM2-135M", 256
DATA = Path(os.environ.get("STOKER_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
SETTINGS = {"train.context": CONTEXT, "train.batch_size": 2, "eval.samples": 0, "eval.every_steps": 1000}


def untouched(run):
    """Whether each frozen weight has the base's bits, or for QLoRA those of the base when it is packed."""
    ours, base, cpu = open_model(run, merge=False), open_model(BASE), torch.device("cpu")
    table = frozen_table(ours.spec)
    return all(torch.equal(ours.weights[name], info.stored(base.weights[name], cpu)) for name, info in table.items())


def gap(theirs, folder, ids):
    with torch.no_grad():
        ours = stoker.load(folder, device="cpu").logits(ids)
        return (theirs.eval()(torch.tensor([ids])).logits[0] - ours).abs().max().item()


def round_trips(folder, text):
    def fresh():
        return transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)

    ids = open_model(BASE).tokenizer.encode(text)[:128]
    loaded = peft.PeftModel.from_pretrained(fresh(), stoker.export(folder / "lora", folder / "to-peft", format="peft"))
    print(f"Stoker's LoRA in peft: logits differ by at most {gap(loaded, folder / 'lora', ids):.1e}")
    merged = transformers.AutoModelForCausalLM.from_pretrained(stoker.export(folder / "lora", folder / "merged"))
    print(f"Merged, in transformers: {gap(merged, folder / 'lora', ids):.1e}")

    torch.manual_seed(0)
    theirs = peft.get_peft_model(fresh(), peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW([weight for weight in theirs.parameters() if weight.requires_grad], lr=2e-3)
    for _ in range(3):
        theirs(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    theirs.save_pretrained(folder / "from-peft")
    print(f"peft's LoRA in Stoker: {gap(theirs, folder / 'from-peft', ids):.1e}")
    print(f"For scale, that LoRA moves the base's logits by up to {gap(theirs, BASE, ids):.1f}")


def main(folder, kinds):
    folder.mkdir(parents=True, exist_ok=True)
    text, train, held_out = (DATA / "tinyshakespeare.txt").read_text(), folder / "train.txt", folder / "held-out.txt"
    train.write_text(text[:-100_000])
    held_out.write_text(text[-12_000:])
    print(f"base: held-out loss {stoker.evaluate(BASE, held_out, context=CONTEXT).loss:.4f}", flush=True)
    for kind in kinds:
        settings = SETTINGS | {"adapter.kind": kind}
        result = stoker.train(train, folder / kind, val=held_out, base=BASE, steps=30, settings=settings)
        reopened = stoker.evaluate(folder / kind, held_out, context=CONTEXT).loss
        print(
            f"{kind}: {trained_count(open_model(folder / kind, merge=False).spec):,} parameters, held-out loss "
            f"{result.val_loss:.4f} ({reopened:.4f} reopened), base untouched: {untouched(folder / kind)}",
            flush=True,
        )
    if "lora" in kinds:
        round_trips(folder, held_out.read_text())


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or ["lora", "qlora", "bottleneck", "prefix"])
