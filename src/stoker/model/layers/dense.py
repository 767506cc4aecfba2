"""The transformer's feed-forward: two matrices with an activation between them, which may be gated (Shazeer 2020)."""

from torch import Tensor

from stoker.kernels.activation import is_recomputed
from stoker.model.context import LayerContext
from stoker.model.linear import Linear, fused_feed_forward
from stoker.model.spec import LayerSpec
from stoker.model.sublayer import Costs, Precision, ScaleFold, Sublayer
from stoker.registry import register


@register("feed_forward", "dense")
class FeedForward(Sublayer):
    supports_lora = supports_prefix = supports_fp8 = supports_tp = supports_quantization = True
    calibrated = verified = True

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.spec = spec
        up_targets = ("gate", "up") if spec.activation == "swiglu" else ("up",)
        self.up = Linear(spec.width, spec.up_widths, spec.bias, lora_targets=up_targets)
        self.down = Linear(spec.hidden, spec.width, spec.bias, writes_residual=True, lora_targets=("down",))

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        return fused_feed_forward(x, self.up, self.down, self.spec.activation)

    def training_costs(self, precision: Precision) -> Costs:
        spec, itemsize = self.spec, precision.itemsize
        up = sum(spec.up_widths)
        saved = itemsize * up
        h_replaces_up = precision.hopper_bf16 and spec.activation == "swiglu" and spec.hidden % 8 == 0
        if not (precision.fused and (is_recomputed(spec.width) or h_replaces_up)):
            saved += spec.hidden * (1 if precision.fp8 else itemsize)  # a matmul keeps its input as it multiplied it
        moved: float = itemsize * (3 * up + 2 * spec.hidden)
        if spec.width <= 2048:  # a narrow model's activation is inside its matmuls
            moved /= 2
            if spec.activation == "swiglu":  # its up half is not stored
                moved -= itemsize * spec.hidden / 2
        return Costs(saved, moved_bytes=moved, gradient_bytes=itemsize * (up + 2 * spec.hidden))

    def scale_folds(self) -> dict[str, ScaleFold]:
        """A scale passes through SwiGLU's linear half, which comes last, and through a squared ReLU, but not GELU."""
        folds = {"up": ScaleFold()}
        if self.spec.activation != "gelu":
            folds["down"] = ScaleFold(("up.weight", "up.bias"), power=0.5 if self.spec.activation == "relu2" else 1.0)
        return folds
