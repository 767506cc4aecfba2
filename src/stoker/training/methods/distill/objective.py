"""Soft targets (Hinton et al. 2015), on top of any objective that scores next tokens."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stoker import hardware
from stoker.engine.loading import read_to
from stoker.kernels.distillation import SoftTargets, linear_distillation
from stoker.messages import log
from stoker.model import ForwardContext, Transformer, parameter_count
from stoker.training.objective import Batch, Objective
from stoker.training.settings import RunSettings


@dataclass(frozen=True)
class Distillation:
    """The teacher sees what `hard` shows the student, with the same document boundaries and no dropout."""

    hard: Objective
    teacher: Transformer
    vocab_size: int  # the tokenizer's. Either model may have spare rows beyond it.
    share: float
    temperature: float
    student_cap: float = 0.0
    z_loss: float = 0.0

    def inputs(self, batch: Batch) -> tuple[Tensor, ForwardContext]:
        return self.hard.inputs(batch)

    def loss(self, model: Transformer, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        operands, soft = model.head_operands(hidden), self._soft_targets(*self.inputs(batch))
        loss = linear_distillation(*operands, batch.targets, soft, cap=self.student_cap, z_loss=self.z_loss)
        return loss, (batch.targets >= 0).sum()

    @torch.no_grad()
    def _soft_targets(self, tokens: Tensor, context: ForwardContext) -> SoftTargets:
        opens = context.opens_document
        if opens is not None and self.teacher.spec.positions == "learned":  # GPT-2 knows only texts that start at 0
            places = torch.arange(tokens.shape[1], device=tokens.device)
            context = replace(context, positions=places - (places * opens).cummax(1).values)
        hidden, head = self.teacher.head_operands(self.teacher(tokens, context))
        return SoftTargets(hidden, head[: self.vocab_size], self.share, self.temperature, self.teacher.spec.logit_cap)


def with_teacher(hard: Objective, settings: RunSettings, vocab_size: int, device: torch.device) -> Objective:
    """`hard` itself, unless the run has soft targets. Every rank then holds the whole teacher."""
    distill = settings.distill
    if not (distill.teacher and distill.share):
        return hard
    teacher, _ = read_to(distill.teacher, device, hardware.pick_dtype(settings.train.precision, device))
    log.info(
        "Teacher: %s parameters. Its soft targets, at temperature %g, are %g%% of the loss.",
        *(f"{parameter_count(teacher.spec):,}", distill.temperature, 100 * distill.share),
    )
    teacher.requires_grad_(False)
    return Distillation(
        hard, teacher, vocab_size, distill.share, distill.temperature, settings.model.logit_cap, settings.train.z_loss
    )
