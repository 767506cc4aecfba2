"""The optimizer's settings."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from stoker.config import Section

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSettings(Section):
    kind: Literal["muon", "adamw"] = "muon"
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
    clip: float = Field(1.0, ge=0)  # the largest gradient norm; 0: no clipping

    @model_validator(mode="after")
    def _usual_rate(self) -> Self:
        if "lr" in self.model_fields_set and not self.lr:
            raise ValueError("optimizer.lr must be above 0.")
        self.derive("lr", 0.02 if self.kind == "muon" else 1e-3)
        return self
