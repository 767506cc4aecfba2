"""Every layout, on real ranks over gloo, against one process that takes each batch whole.

By default a few cases run that cover each mechanism. `make test-all` runs them all.
"""

import pytest

from parallel.layouts import compare_all
from parallel.starting import on_ranks
from stoker.config import parse_assignment
from support import EXHAUSTIVE, exhaustive

ALIASES = {"zero", "tensor", "pipeline", "schedule", "replicas", "offload", "expert"}
# The models between them have tied and untied heads, biases, learned positions, QK-norm, windows and dropout.
# The gradient of the keys' bias is zero but for rounding, which the usual epsilon would make into whole steps.
ADAMW = "spec=gpt2 optimizer.kind=adamw optimizer.eps=1e-4 model.dropout=0.1"
LAMB = "spec=llama-grouped-tied-bias optimizer.kind=lamb optimizer.eps=1e-4"
MUON = "spec=window optimizer.kind=muon optimizer.split_heads=true optimizer.even_neurons=true"
SHAMPOO = "spec=llama optimizer.kind=shampoo optimizer.shampoo_block=16 optimizer.shampoo_every=3"
RULES = {"adamw": ADAMW, "muon": MUON, "lamb": LAMB, "shampoo": SHAMPOO}
ZEROS = [f"zero={stage}" for stage in range(4)]
RAMP = "train.first_batch_size=4 train.ramp_steps=4 schedule.batch_scaling=sqrt"

LAYOUTS = {
    2: [*ZEROS, "tensor=2", "pipeline=2 schedule=gpipe", "pipeline=2", "pipeline=2 schedule=interleaved"],
    4: [*ZEROS, "zero=3 replicas=2", "zero=1 replicas=2", "tensor=4", "pipeline=4", "pipeline=4 schedule=gpipe"],
    8: ["tensor=2 pipeline=2 zero=1", "tensor=2 pipeline=2 zero=3 schedule=interleaved train.recompute=full"],
}
LAYOUTS[4] += ["pipeline=2 schedule=interleaved zero=2", "tensor=2 zero=3"]
CASES = [(ranks, layout, rule) for ranks, each in LAYOUTS.items() for layout in each for rule in ("adamw", "muon")]
CASES += [
    (2, "zero=2", "lamb"),
    (2, "zero=1", "shampoo"),
    (2, "zero=2 offload=true", "adamw"),
    (2, "zero=3 offload=true train.recompute=selective", "muon"),
    (2, "tensor=2 offload=true train.recompute=selective model.logit_cap=2", "lamb"),
    (2, f"pipeline=2 {RAMP}", "adamw"),
    (2, f"zero=3 {RAMP}", "muon"),
    (4, "tensor=2 zero=3", "shampoo"),
    (4, "tensor=2 zero=0 train.recompute=full", "lamb"),
    (4, "pipeline=2 zero=3", "lamb"),
]
# A LoRA's random factors at the usual alpha would outweigh the base, and magnify rounding.
LORA, QLORA = "adapter.kind=lora adapter.alpha=2 adapter.targets=q,v,out,up,down", "adapter.kind=qlora adapter.alpha=2"
BOTTLENECK, PREFIX = "adapter.kind=bottleneck adapter.rank=8", "adapter.kind=prefix"
CASES += [(2, f"{layout} {adapter}", "adamw") for layout in LAYOUTS[2] for adapter in (LORA, BOTTLENECK, PREFIX)]
CASES += [(2, f"{layout} {QLORA}", "muon") for layout in LAYOUTS[2] if "tensor" not in layout]
TOKEN_ROWS = f"{LORA} adapter.tokens=3,32,60"  # on both sides of a split vocabulary; AdamW's model has a tied head
CASES += [(2, f"{layout} {TOKEN_ROWS}", rule) for layout in LAYOUTS[2] for rule in ("adamw", "muon")]
DEEPSEEK, SWITCH = "spec=deepseek", "spec=switch"
CASES += [(2, f"{layout} {DEEPSEEK}", "muon") for layout in LAYOUTS[2] if "tensor" not in layout]
CASES += [(2, f"expert=2 {layout} {SWITCH}", "adamw") for layout in ZEROS[1:]]
CASES += [
    (2, f"expert=2 offload=true {DEEPSEEK}", "muon"),
    (2, f"expert=2 {BOTTLENECK} {DEEPSEEK}", "adamw"),
    (2, f"expert=2 zero=3 {BOTTLENECK} {SWITCH}", "adamw"),
    (2, f"expert=2 train.recompute=selective {DEEPSEEK}", "lamb"),
    (2, "expert=2 spec=mixtral", "shampoo"),
    (2, f"expert=2 {SWITCH} model.experts.count=2 model.experts.bias_step=0.01", "muon"),  # one expert on each rank
    (4, f"zero=2 {SWITCH} model.experts.count=3 model.experts.bias_step=0.01", "muon"),  # a rank has none of the bias
    (4, f"expert=2 zero=3 pipeline=2 {DEEPSEEK} model.feed_forwards=dense*3,experts", "adamw"),
    (4, f"expert=2 zero=2 {DEEPSEEK}", "muon"),
    (4, f"expert=2 pipeline=2 schedule=interleaved {DEEPSEEK}", "muon"),
]
RECURRENT = [
    (2, "zero=3 spec=hybrid train.recompute=full", "adamw"),
    (2, "pipeline=2 spec=rwkv train.recompute=selective", "adamw"),
    (2, "zero=2 offload=true spec=mamba", "muon"),
    (2, "zero=1 spec=s4", "muon"),
    (2, "pipeline=2 spec=mamba2", "muon"),
]
CASES += RECURRENT
UNUSED = "model.feed_forwards=sometimes,dense"  # a plug-in that leaves parameters unused, on some ranks or on all
CASES += [(2, f"{layout} {UNUSED}", "adamw") for layout in (*ZEROS, "pipeline=2", "zero=2 offload=true")]
CASES += [(4, f"zero=3 replicas=2 train.recompute=full {UNUSED}", "adamw"), (4, "zero=0 pipeline=2", "adamw")]
CASES += [(4, "zero=3 pipeline=2 schedule=gpipe", "adamw"), (4, "zero=1 pipeline=2 schedule=interleaved", "adamw")]
# Groups of five cross ranks and micro-batches, and some have too many targets.
SAMPLED = "train.sampled_softmax=true train.softmax_candidates=53 train.softmax_group=5"
CASES += [
    (2, f"{layout} {SAMPLED}", rule) for layout in ("zero=0", "zero=3", "pipeline=2") for rule in ("adamw", "muon")
]
EXTRAS = "spec=extras model.ngram_rows=53"
CASES += [
    (2, f"pipeline=2 {EXTRAS}", "adamw"),
    (2, "zero=3 spec=ngrams train.recompute=full optimizer.eps=1e-4", "muon"),
    (2, "zero=2 offload=true spec=extras train.recompute=full", "adamw"),
    (2, "zero=3 spec=extras adapter.kind=lora", "adamw"),
]
FEW = [
    (2, f"tensor=2 {EXTRAS} model.embedding_skips=true", "adamw"),
    (4, f"zero=3 pipeline=2 {SAMPLED}", "adamw"),
    RECURRENT[0],
    (2, f"expert=2 {DEEPSEEK}", "muon"),
    (4, f"expert=4 zero=3 train.recompute=full {SWITCH}", "adamw"),
    (2, f"zero=3 train.recompute=full {QLORA}", "adamw"),
    (2, f"tensor=2 {TOKEN_ROWS}", "muon"),
    (2, f"zero=1 {PREFIX}", "adamw"),
    (2, f"pipeline=2 {BOTTLENECK}", "adamw"),
    (2, "zero=1", "shampoo"),
    (2, f"zero=1 {UNUSED}", "adamw"),
    (2, "tensor=2", "adamw"),
    (2, f"pipeline=2 schedule=gpipe {RAMP}", "adamw"),
    (2, "zero=2 offload=true train.recompute=selective", "lamb"),
    (4, "zero=3 replicas=2", "muon"),
    (4, "zero=0 tensor=2", "muon"),
    (4, "zero=2 pipeline=2", "adamw"),
    (8, LAYOUTS[8][1], "muon"),
]
CASES = CASES + [case for case in FEW if case not in CASES] if EXHAUSTIVE else FEW


def settings_of(layout, rule):
    pairs = map(parse_assignment, f"model.init=gpt2 {RULES[rule]} {layout}".split())
    return {f"parallel.{key}" if key in ALIASES else key: value for key, value in pairs}


def errors_of(ranks, cases, gpu=False):
    """One launch for all the cases. They come back by name, and are printed."""
    settings = {f"{layout} {rule}": settings_of(layout, rule) for layout, rule in cases}
    found = on_ranks(ranks, compare_all, settings, gpu=gpu)[0]
    for name, errors in found.items():
        print(f"{ranks} ranks, {name}:", ", ".join(f"{what} {error:.1e}" for what, error in errors.items()))
    assert len(found) == len(cases)
    return found


@pytest.mark.parametrize("ranks", [2, 4, exhaustive(8)])
def test_gradients_and_weights_match_one_process(ranks):
    cases = [(f"{layout} train.device=cpu", rule) for count, layout, rule in CASES if count == ranks]
    for name, errors in errors_of(ranks, cases).items():
        assert all(error <= 1e-5 for error in errors.values()), name


@pytest.mark.gpu
@pytest.mark.fp8
def test_two_ranks_on_one_gpu_match_one_process():
    """NCCL refuses to share a GPU, and gloo does not, though it has no pipelines there."""
    exact = [("tensor=2", "adamw"), ("zero=1", "muon"), ("zero=2 offload=true", "adamw"), ("zero=3", "lamb")]
    exact += [("zero=0", "adamw"), (f"zero=2 {UNUSED}", "adamw")]
    exact += [(f"zero=3 {QLORA}", "adamw"), (f"expert=2 zero=3 {SWITCH}", "muon")]
    cases = [(f"{layout} train.precision=fp32", rule) for layout, rule in exact]
    for precision in ("bf16", "fp8"):
        rounded = ["tensor=2 train.recompute=full", "zero=3 train.recompute=selective offload=true", "zero=2"]
        cases += [(f"{layout} train.precision={precision}", "muon") for layout in rounded]
    for name, errors in errors_of(2, cases, gpu=True).items():
        assert errors["gradients"] <= (1e-4 if "fp32" in name else 0.1 if "bf16" in name else 0.5), name
        assert errors["losses"] <= (1e-4 if "fp32" in name else 0.03), name
