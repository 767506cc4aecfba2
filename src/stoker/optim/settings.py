"""The optimizer's settings."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from stoker.config import Section

Beta = Annotated[float, Field(ge=0, lt=1)]
_USUAL_RATES = {"muon": 0.02, "adamw": 1e-3, "lamb": 0.02, "shampoo": 2e-3}


class OptimizerSettings(Section):
    kind: Literal["muon", "adamw", "lamb", "shampoo"] = "muon"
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

    @model_validator(mode="after")
    def _usual_rate(self) -> Self:
        if "lr" in self.model_fields_set and not self.lr:
            raise ValueError("optimizer.lr must be above 0.")
        self.derive("lr", _USUAL_RATES[self.kind])
        return self
