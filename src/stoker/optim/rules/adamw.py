"""AdamW (Loshchilov and Hutter 2019). The matrix rules leave the embeddings, the head and the vectors to it."""

from torch.optim.adamw import adamw

from stoker import kernels
from stoker.kernels.overlap import on_side_stream
from stoker.optim.flat_buffers import FlatBuffers, GroupSpec, ParamGroup
from stoker.optim.rule import ElementwiseRule, StepInputs
from stoker.registry import register

_HOST_CHUNK = 2**26  # the weights that go to the device while the CPU updates the next ones


@register("optimizer", "adamw")
class AdamW(ElementwiseRule):
    default_lr = 1e-3
    finetune_lr_factor = 1
    state_names = ("mean", "square")
    supports_cuda_graph = True
    supports_mup = True

    def update(self, buffers: FlatBuffers, inputs: StepInputs) -> None:
        for group in self.groups:
            on_side_stream(self._update_offloaded if buffers.offload else self._update_group, buffers, group, inputs)

    def _update_group(self, buffers: FlatBuffers, group: ParamGroup, inputs: StepInputs) -> None:
        span = group.span
        beta1, beta2 = self.settings.betas
        kernels.adamw_update(
            buffers.master[span],
            None if buffers.copy is None else buffers.copy[span],
            buffers.grad[span],
            self.flat_state["mean"][span],
            self.flat_state["square"][span],
            inputs.lr_scale,
            inputs.step,
            inputs.grad_scale,
            group.spec.lr,
            group.spec.weight_decay,
            beta1,
            beta2,
            self.settings.eps,
        )

    def _update_offloaded(self, buffers: FlatBuffers, group: ParamGroup, inputs: StepInputs) -> None:
        for start in range(group.span.start, group.span.stop, _HOST_CHUNK):
            span = slice(start, min(start + _HOST_CHUNK, group.span.stop))
            if not inputs.grad_scale.isnan():
                self._update_on_host(buffers, span, group.spec, inputs)
            buffers.sync_params(span)

    def _update_on_host(self, buffers: FlatBuffers, span: slice, spec: GroupSpec, inputs: StepInputs) -> None:
        """PyTorch's fused update is one vectorised pass on every core. It overwrites the gradient."""
        beta1, beta2 = self.settings.betas
        adamw(
            params=[buffers.master[span]],
            grads=[buffers.grad[span]],
            exp_avgs=[self.flat_state["mean"][span]],
            exp_avg_sqs=[self.flat_state["square"][span]],
            max_exp_avg_sqs=[],
            state_steps=[inputs.step - 1],
            fused=True,
            grad_scale=1 / inputs.grad_scale,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            eps=self.settings.eps,
            maximize=False,
            lr=float(inputs.lr_scale) * spec.lr,
            weight_decay=spec.weight_decay / spec.lr,
        )
