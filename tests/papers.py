"""LAMB and Shampoo as their papers print them: in float64, one tensor or block at a time."""

from collections import defaultdict

import torch

from stoker.model import parameter_table
from support import random_weights


class Paper:
    def __init__(self, spec, settings):
        self.table, self.settings, self.t = parameter_table(spec), settings, 0
        self.weights = {name: weight.double() for name, weight in random_weights(spec).items()}
        self.state = defaultdict(float)

    def step(self, grads, rate):
        self.t += 1
        norm = sum(grad.square().sum() for grad in grads.values()) ** 0.5
        for name, x in self.weights.items():
            decay = 0 if self.table[name].role in ("gain", "bias") else self.settings.weight_decay
            self.update(name, x, grads[name] * min(1, self.settings.clip / norm), rate * self.settings.lr, decay)

    def mean(self, key, value, beta):
        self.state[key] = beta * self.state[key] + (1 - beta) * value
        return self.state[key] / (1 - beta**self.t)

    def adam(self, key, g):
        m, v = self.mean((key, "m"), g, self.settings.betas[0]), self.mean((key, "v"), g * g, self.settings.betas[1])
        return m, m / (v.sqrt() + self.settings.eps)


class Lamb(Paper):
    """Algorithm 2 of You et al. 2020, with their φ(z) = max(z, lower bound)."""

    def update(self, name, x, g, lr, decay):
        u = self.adam(name, g)[1] + decay * x
        x -= lr * max(x.norm(), 0.02 * x.numel() ** 0.5) / u.norm() * u


class Shampoo(Paper):
    """Algorithm 1 of Gupta et al. 2018, grafted onto AdamW as in Algorithm 2 of Shi et al. 2023."""

    def update(self, name, x, g, lr, decay):
        x *= 1 - lr * decay
        info = self.table[name]
        if info.role != "matrix":
            x -= lr * (info.std / 0.02 if info.role == "embedding" else 1) * self.adam(name, g)[1]
            return
        for index, (w, grad) in enumerate(zip(self.blocks(x, info), self.blocks(g, info), strict=True)):
            key, every = (name, index), self.settings.shampoo_every
            m, adam = self.adam(key, grad)
            for side, gram in (("L", grad @ grad.T), ("R", grad.T @ grad)):
                factor = self.mean((key, side), gram, self.settings.betas[1])
                if self.t % every == 0 or self.t in (1, 2, 4, 8, 16):
                    u, s, _ = torch.linalg.svd(factor)
                    self.state[key, side, "root"] = u @ torch.diag((s + 1e-6 * s[0]) ** -0.25) @ u.T
            p = self.state[key, "L", "root"] @ m @ self.state[key, "R", "root"]
            w -= lr * adam.norm() / p.norm() * p

    def blocks(self, matrix, info):
        def side(length):
            return max(n for n in range(1, self.settings.shampoo_block + 1) if length % n == 0)

        strips = [strip for segment in matrix.split(info.segments) for strip in segment.split(side(len(segment)))]
        return [block for strip in strips for block in strip.split(side(matrix.shape[1]), dim=1)]


PAPERS = {"lamb": Lamb, "shampoo": Shampoo}
