"""The short causal convolution of each channel that precedes Mamba's scans. RWKV's token shift is one of two taps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import runs_triton
from stoker.kernels.recurrence import Advanced, Carried, check_rows, check_shapes, scan_reference


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    silu: bool = False,
    *,
    opens_document: Tensor | None = None,
    carried: Carried | None = None,
) -> Tensor:
    """The bias plus a weighted sum of each channel's last few values, and then SiLU if asked for.

    x and the result: (batch, length, channels). weight: (channels, taps), whose last tap is the token's own, as in
    `Conv1d`. bias: (channels,). A slot's state: (taps - 1, channels), its latest inputs.
    """
    check_rows(x, 3, (weight.shape[-1] - 1, x.shape[-1]), opens_document, carried)
    check_shapes(weight=(weight, (x.shape[2], max(1, weight.shape[-1]))), bias=(bias, x.shape[2:]))
    if runs_triton(x):
        from stoker.kernels.gpu.convolution import forward, resume

        operands = x, weight, bias, silu
        return forward(*operands, opens_document) if carried is None else resume(*operands, carried)
    return causal_conv_reference(x, weight, bias, silu, opens_document=opens_document, carried=carried)


def causal_conv_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    silu: bool = False,
    *,
    opens_document: Tensor | None = None,
    carried: Carried | None = None,
) -> Tensor:
    past = weight.shape[1] - 1

    def advance(state: Tensor, opens: Tensor, x: Tensor) -> Advanced:
        length = x.shape[1]
        window, document = torch.cat([state, x], 1), F.pad(opens.cumsum(1), (past, 0))[..., None]
        *earlier, own = weight.T.contiguous()
        out = x * own if bias is None else x * own + bias
        for first, tap in enumerate(earlier):
            seen = document[:, first : first + length] == document[:, past:]
            out = out + window[:, first : first + length] * seen * tap
        return F.silu(out) if silu else out, window[:, length:] * (document[:, length:] == document[:, -1:])

    return scan_reference(advance, (x,), (past, x.shape[2]), opens_document, carried, x.shape[1]).to(x.dtype)
