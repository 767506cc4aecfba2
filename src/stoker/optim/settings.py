"""The optimizer's settings."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from stoker.config import NO_OPTIONS, Options, Section
from stoker.errors import StokerError
from stoker.optim.rule import Rule
from stoker.optim.torch_optim import TorchOptimRule
from stoker.registry import OPTIMIZERS

Beta = Annotated[float, Field(ge=0, lt=1)]


def rule_of(kind: object) -> type[Rule]:
    """The rule for a value of `optimizer.kind`, which need not have been validated."""
    registered = OPTIMIZERS[str(kind)]
    if not (isinstance(registered, type) and issubclass(registered, Rule)):
        return TorchOptimRule
    if missing := sorted(registered.__abstractmethods__):
        raise StokerError(f"The optimizer {kind} lacks these methods of a Rule: {', '.join(missing)}. Define them.")
    return registered


class OptimizerSettings(Section):
    kind: str = "muon"  # the name of a registered optimizer
    lr: float = Field(0.0, ge=0)  # the peak rate; 0: the usual one for the kind
    adamw_lr: float = Field(4e-3, gt=0)  # under Muon, for embeddings and the head
    gain_lr: float | None = Field(None, gt=0)  # under Muon, for gains and biases; None: `adamw_lr`
    weight_decay: float = Field(0.1, ge=0)
    adamw_decay: float | None = Field(None, ge=0)  # under Muon, for embeddings and the head; None: `weight_decay`
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: float = Field(1e-8, gt=0)
    momentum: Beta = 0.95  # Muon's
    momentum_warmup: int = Field(0, ge=0)  # the steps in which it rises to that from 0.85
    polar_express: bool = False  # Muon's coefficients
    split_heads: bool = False  # Muon orthogonalises each head of Q, K and V apart
    even_neurons: bool = False  # NorMuon
    shampoo_block: int = Field(1024, ge=2)  # the longest side of the blocks that Shampoo cuts a matrix into
    shampoo_every: int = Field(25, ge=1)  # the steps between Shampoo's matrix roots
    clip: float = Field(1.0, ge=0)  # the largest gradient norm; 0: no clipping
    average: float = Field(0.0, ge=0, le=0.25)  # the horizon of the weights' moving average, as a share of the run
    options: Options = NO_OPTIONS  # further keyword arguments for a plug-in's class

    @property
    def rule(self) -> type[Rule]:
        return rule_of(self.kind)

    @model_validator(mode="after")
    def _follow_the_rule(self) -> Self:
        if "lr" in self.model_fields_set and not self.lr:
            raise ValueError("optimizer.lr must be above 0.")
        if self.options and not OPTIMIZERS.is_plugin(self.kind):
            raise ValueError(f"optimizer.options is for a plug-in's optimizer, and {self.kind} has none. Leave it out.")
        for name, value in self.rule.defaults(self).items():
            if name not in self.model_fields_set:
                self.__dict__[name] = value
        if not self.lr:
            raise ValueError(f"The optimizer {self.kind} has no default learning rate. Set optimizer.lr.")
        self.rule.check(self, sharded=False)
        return self

    def check(self, *, sharded: bool, offload: bool, mup: bool) -> None:
        """Refuse what the rule does not support. With `sharded`, no rank updates all the parameters."""
        if offload and not self.rule.supports_offload:
            raise StokerError(
                f"parallel.offload updates the weights on the CPU, and {self.kind} is too slow there. "
                "Leave one of them out."
            )
        if mup and not self.rule.supports_mup:
            supported = [name for name, rule in OPTIMIZERS.items() if getattr(rule, "supports_mup", False)]
            raise StokerError(
                f"muP (model.base_width) has rules for {' and '.join(supported)}, and none for {self.kind}."
            )
        self.rule.check(self, sharded)

    def describe(self) -> str:
        """For the run's log: how a plug-in's class is called. It is empty for Stoker's own rules."""
        return self.rule.describe(self)
