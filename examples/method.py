"""Two training methods with losses of their own. Each trains on text and on chats.

    stoker train notes/ --out runs/focal --plugin examples/method.py --method focal --set focal.gamma=1
    stoker train chats.jsonl --from MODEL --out runs/smooth --plugin examples/method.py --method label_smoothing

The result is an ordinary model, so `generate`, `eval`, `export` and `report` need no plug-in.
"""

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

import stoker
from stoker.plugin import Batch, RunSettings, Section, TrainingMethod, Transformer


@stoker.register("method", "focal")
class FocalLoss(TrainingMethod):
    """Tokens that the model already predicts count for less (Lin et al. 2017). This is plain PyTorch on logits."""

    class Options(Section):
        gamma: float = Field(2.0, ge=1)

    def token_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        cross_entropy = F.cross_entropy(logits, targets, reduction="none")
        miss = 1 - (-cross_entropy).exp()  # the probability of any other token
        return miss**self.options.gamma * cross_entropy


@stoker.register("method", "label_smoothing")
class LabelSmoothing(TrainingMethod):
    """A share of each target is spread over the vocabulary (Szegedy et al. 2016). This works on the hidden states.

    The loss is the cross-entropy plus share * (the target's logit - the mean logit). Both of those logits are one
    product with the hidden state, so the fused kernel does the rest, and the whole logits never exist.
    """

    class Options(Section):
        share: float = Field(0.1, ge=0, lt=1)

    makes_logits = False

    @classmethod
    def check(cls, settings: RunSettings) -> None:
        if settings.model.logit_cap:
            raise ValueError("label_smoothing needs logits that are linear in the hidden state, so no model.logit_cap.")

    def loss(self, model: Transformer, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        cross_entropy, count = super().loss(model, hidden, batch)
        hidden, head = model.head_operands(hidden)
        target_rows = stoker.kernels.embed(batch.targets.clamp(min=0), head)
        margins = (hidden * (target_rows - head.mean(0))).float().sum(-1)
        # A mask multiplies, because indexing by it would wait for the GPU, which a CUDA graph cannot do.
        return cross_entropy + self.options.share * (margins * (batch.targets >= 0)).sum(), count
