"""Weighted mixtures of sources, as in the Pile (Gao et al. 2020). Text is stored once, and the sampler repeats it."""

from collections.abc import Sequence
from dataclasses import dataclass

from stoker.errors import StokerError
from stoker.messages import log

HEAVY_EPOCHS = 4  # from here on, repeated text is worth clearly less than new text (Muennighoff et al. 2023)


@dataclass(frozen=True)
class MixtureComponent:
    name: str
    tokens: int  # its stretch of the training stream, which follows that of the one before
    share: float  # of the tokens that training draws

    def epochs(self, trained_tokens: float) -> float:
        return trained_tokens * self.share / self.tokens


def mix(names: Sequence[str], tokens: Sequence[int], weights: Sequence[float | None]) -> list[MixtureComponent]:
    """Sources without a weight share what the others leave of 1, by their size. If all have one, any scale will do."""
    rows = list(zip(names, tokens, weights, strict=True))
    if bare := [name for name, size, weight in rows if weight and not size]:
        raise StokerError(f"{bare[0]} has a weight, but all that it has left is validation text or repeats of it.")
    given, rest = sum(weight or 0 for weight in weights), sum(size for _, size, weight in rows if not weight)
    components = []
    for name, size, weight in rows:
        if weight:
            components.append(MixtureComponent(name, size, weight if rest else weight / given))
        elif size:
            components.append(MixtureComponent(name, size, (1 - given) * size / rest))
    return components


def effective_tokens(mixture: Sequence[MixtureComponent]) -> int:
    """The size of an unweighted text in which a drawn token would recur as often."""
    return round(1 / sum(each.share**2 / each.tokens for each in mixture))


def report_epochs(mixture: Sequence[MixtureComponent], trained_tokens: float, when: str) -> None:
    for each in mixture:
        epochs = each.epochs(trained_tokens)
        log.info("Mix:    %5.1f%%, %.3g epochs %s: %s", 100 * each.share, epochs, when, each.name)
        if epochs > HEAVY_EPOCHS:
            log.warning(
                "%s is repeated %.3g times %s, and past %d the model gains little and starts to memorise it. "
                "Lower its weight, or add text.",
                each.name,
                epochs,
                when,
                HEAVY_EPOCHS,
            )
