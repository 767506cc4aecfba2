"""The distillation loss's time and memory on a GPU.

python benchmarks/measure_distillation_loss.py
"""

import torch
import torch.nn.functional as F
from triton.testing import do_bench

from stoker import kernels

ROWS, HEAT = 8192, 2.0
SHAPES = [(50257, 768, 1600), (128256, 2048, 4096)]  # the vocabulary, and the student's and the teacher's width


def hard_alone(x, head, targets, teacher):
    return kernels.linear_cross_entropy(x, head, targets)


def whole_logits(x, head, targets, teacher):
    z, u = F.linear(x, head).float(), F.linear(teacher.x, teacher.weight).float()
    soft = F.kl_div((z / HEAT).log_softmax(1), (u / HEAT).log_softmax(1), reduction="sum", log_target=True)
    return (F.cross_entropy(z, targets, reduction="sum") + HEAT**2 * soft) / 2


def measure(vocab, *widths):
    (x, head), theirs = (
        [torch.randn(rows, width, device="cuda", dtype=torch.bfloat16) / width**0.25 for rows in (ROWS, vocab)]
        for width in widths
    )
    leaves, targets = (x.requires_grad_(), head.requires_grad_()), torch.randint(vocab, (ROWS,), device="cuda")
    teacher = kernels.SoftTargets(*theirs, temperature=HEAT)
    for way in (kernels.linear_distillation, whole_logits, hard_alone):
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        time = do_bench(lambda way=way: torch.autograd.grad(way(*leaves, targets, teacher), leaves))
        memory = (torch.cuda.max_memory_allocated() - held) / 2**30
        print(f"vocabulary {vocab}, widths {widths}, {way.__name__:<20}{time:7.2f} ms {memory:6.2f} GiB")


if __name__ == "__main__":
    for shape in SHAPES:
        measure(*shape)
