"""The scans are enough to write transformers' Mamba, Mamba-2 and RWKV, and the S4D paper's convolution."""

import pytest
import torch
import torch.nn.functional as F

from stoker import kernels
from support import assert_near

transformers = pytest.importorskip("transformers")


def check(module, ours):
    """transformers computes parts in fp32 whatever the dtype, so this is in fp32."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(torch.randn_like(parameter) * 0.3)
    x = torch.randn(2, 21, 16, requires_grad=True)
    leaves, upstream, theirs = [x, *module.parameters()], torch.randn_like(x), module.eval()(x)
    outputs = ours(module, x), theirs[0] if isinstance(theirs, tuple) else theirs
    for pair in zip(*([out, *torch.autograd.grad(out, leaves, upstream)] for out in outputs), strict=True):
        assert_near(*pair, 2e-5)


def test_mamba():
    def ours(m, x):
        x, gate = m.in_proj(x).chunk(2, -1)
        x = kernels.causal_conv(x, m.conv1d.weight[:, 0], m.conv1d.bias, silu=True)
        step, b, c = m.x_proj(x).split([3, 5, 5], -1)
        return m.out_proj(kernels.selective_scan(x, m.dt_proj(step), -m.A_log.exp(), b, c, m.D, gate))

    config = transformers.MambaConfig(hidden_size=16, state_size=5, time_step_rank=3, use_associative_scan=False)
    check(transformers.models.mamba.modeling_mamba.MambaMixer(config, 0), ours)


def test_mamba2():
    def ours(m, x):
        gate, xbc, step = m.in_proj(x).split([32, 32 + 20, 4], -1)
        x, b, c = kernels.causal_conv(xbc, m.conv1d.weight[:, 0], m.conv1d.bias, silu=True).split([32, 10, 10], -1)
        x, b, c = x.unflatten(-1, (4, 8)), b.unflatten(-1, (2, 5)), c.unflatten(-1, (2, 5))
        step = F.softplus(step + m.dt_bias).clamp(*m.time_step_limit)
        y = kernels.linear_scan(c, b, x * step[..., None], step * -m.A_log.exp()) + m.D[:, None] * x
        return m.out_proj(m.norm(y.flatten(2), gate))

    config = transformers.Mamba2Config(hidden_size=16, num_heads=4, head_dim=8, n_groups=2, state_size=5, chunk_size=8)
    check(transformers.models.mamba2.modeling_mamba2.Mamba2Mixer(config, 0), ours)


def test_rwkv():
    def ours(m, x):
        previous = kernels.causal_conv(x, x.new_tensor([1, 0]).expand(16, 2))
        k, v, r = (previous.lerp(x, mix) for mix in (m.time_mix_key, m.time_mix_value, m.time_mix_receptance))
        mean = kernels.wkv(m.key(k), m.value(v), -m.time_decay.exp(), m.time_first)
        return m.output(m.receptance(r).sigmoid() * mean)

    check(transformers.models.rwkv.modeling_rwkv.RwkvSelfAttention(transformers.RwkvConfig(hidden_size=16)), ours)


def test_s4d_is_a_long_convolution():
    x, step = torch.randn(2, 50, 3, dtype=torch.float64), torch.rand(3, 1, dtype=torch.float64) / 10
    a = (-0.5 + 1j * torch.pi * torch.arange(4, dtype=torch.float64)).expand(3, 4)  # S4D-Lin
    rate, weight = step * a, 2 * torch.randn_like(a) * (step * a).expm1() / a  # a zero-order hold, and conjugate pairs
    kernel = (weight * (rate * torch.arange(50)[:, None, None]).exp()).sum(-1).real
    expected = torch.fft.irfft(torch.fft.rfft(x, 100, 1) * torch.fft.rfft(kernel, 100, 0), 100, 1)[:, :50]
    assert_near(kernels.diagonal_scan(x, rate, weight), expected, 1e-12)
