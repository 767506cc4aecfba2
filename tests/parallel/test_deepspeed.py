"""ZeRO 1, 2 and 3 against DeepSpeed's, which updates the same model with PyTorch's AdamW."""

import os
from importlib.util import find_spec

import pytest
import torch

from parallel.layouts import CPU, Records, Samples
from parallel.starting import on_ranks
from stoker.model import build, initial_weights
from stoker.training.objective import CausalLMLoss
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer
from support import small_spec

STEPS, BATCH, MICRO_BATCH, RATE, DECAY, CLIP = 20, 12, 2, 3e-3, 0.1, 0.5


class Counting(Samples):
    """Rows that count upwards with some noise, so that the loss falls."""

    def windows(self, first, count):
        return (super().windows(first, count) % 3 + 1).cumsum(1) % self.spec.vocab_size


def with_stoker(spec, stage, ranks):
    settings = {
        "model": spec.model_dump(),
        "train": {"steps": STEPS, "batch_size": BATCH, "micro_batch_size": MICRO_BATCH},
        "optimizer": {"kind": "adamw", "lr": RATE, "weight_decay": DECAY, "clip": CLIP},
        "schedule": {"warmup": 0, "cooldown": 0},
        "parallel": {"devices": ranks.world_size, "zero": stage},
    }
    records = Records()
    Trainer(RunSettings.parse(settings), Counting(spec), CPU, CausalLMLoss(), ranks).train(STEPS, [records])
    return [record.loss for record in records], [record.grad_norm for record in records]


class WithLoss(torch.nn.Module):
    """DeepSpeed gathers weights only within a forward pass, so the loss must be in one."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, targets):
        return self.model.loss(self.model(tokens), targets)


def with_deepspeed(spec, stage, ranks):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo, and nothing to compile
    model = WithLoss(build(spec, dict(initial_weights(spec, 0, CPU))))
    groups = [
        {"params": [weight for weight in model.parameters() if weight.dim() == dim], "weight_decay": decay}
        for dim, decay in ((2, DECAY), (1, 0.0))
    ]
    config = {
        "train_batch_size": BATCH,
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000},
    }
    if stage == 3:
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 0  # shard even the small weights
    adamw = torch.optim.AdamW(groups, RATE, betas=(0.9, 0.95))
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw, config=config)
    assert (engine.zero_optimization_stage(), engine.gradient_accumulation_steps()) == (stage, 3)
    losses, rows = [], BATCH // ranks.world_size
    for step in range(STEPS):
        total = 0.0
        for part in torch.from_numpy(Counting(spec).windows(step * BATCH + ranks.rank * rows, rows)).split(MICRO_BATCH):
            loss = engine(part[:, :-1], part[:, 1:]) / part[:, 1:].numel()
            engine.backward(loss)
            engine.step()
            total += loss.item() * MICRO_BATCH / BATCH
        losses.append(sum(each for (each,) in ranks.gather([total])))
    return losses


def both(ranks):
    os.environ["DS_ACCELERATOR"] = "cpu"
    spec = small_spec("llama", init="gpt2", kv_heads=2)  # with GPT-2's sizes, all weights have one rate
    with ranks.connected(CPU, 300):
        return [(*with_stoker(spec, stage, ranks), with_deepspeed(spec, stage, ranks)) for stage in (1, 2, 3)]


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed: pip install deepspeed")
def test_each_stage_has_the_losses_of_deepspeeds():
    for stage, (losses, norms, theirs) in enumerate(on_ranks(2, both)[0], 1):
        worst, clipped = max(abs(a - b) for a, b in zip(losses, theirs, strict=True)), sum(n > CLIP for n in norms)
        print(f"ZeRO {stage}: {losses[0]:.4f} to {losses[-1]:.4f}, {clipped} steps clipped, difference {worst:.1e}")
        assert clipped > STEPS / 2 and losses[-1] < losses[0] - 0.5
        assert worst < 1e-5
