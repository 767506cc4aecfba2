"""Well-known models: to place a run among them, and to say when continuing one is the better buy."""

from stoker.scaling.law import CHINCHILLA, AdjustedLaw

# Training FLOPs, as Epoch AI's table of notable models gives them. GPT-4's is its estimate.
KNOWN = {
    "AlexNet (2012)": 4.7e17,
    "the first Transformer (2017)": 7.4e18,
    "BERT-Large (2018)": 2.9e20,
    "GPT-2 1.5B (2019)": 1.9e21,
    "Llama 2 7B (2023)": 8.4e22,
    "GPT-3 (2020)": 3.1e23,
    "Chinchilla (2022)": 5.8e23,
    "DeepSeek-V3 (2024)": 3.4e24,
    "GPT-4 (2023)": 2.1e25,
    "Llama 3.1 405B (2024)": 3.8e25,
}
# Open models that Stoker can continue: parameters and training tokens, from their model cards.
PRETRAINED = {
    "HuggingFaceTB/SmolLM2-135M": (135e6, 2e12),
    "HuggingFaceTB/SmolLM2-360M": (362e6, 4e12),
    "HuggingFaceTB/SmolLM2-1.7B": (1.71e9, 11e12),
    "Qwen/Qwen2.5-7B": (7.6e9, 18e12),
    "Qwen/Qwen2.5-32B": (32.5e9, 18e12),
    "Qwen/Qwen2.5-72B": (72.7e9, 18e12),
}
_LEAST_TOKENS = 1e6  # of continuing, which the budget has to buy


def _times(ratio: float) -> str:
    return f"{ratio:.2g}" if ratio < 10 else f"{float(f'{ratio:.2g}'):,.0f}"


def placing(flops: float) -> str:
    def beside(name: str) -> str:
        if 0.9 < (ratio := flops / KNOWN[name]) < 1.1:
            return f"about that of {name}"
        return f"{_times(ratio)} times that of {name}" if ratio > 1 else f"1/{_times(1 / ratio)} of that of {name}"

    below = [name for name, used in KNOWN.items() if used <= flops]
    return f"Its compute is {', and '.join(map(beside, below[-1:] + list(KNOWN)[len(below) :][:1]))}."


def better_start(parameters: float, tokens: float, unique: float) -> str | None:
    """The largest open model that Chinchilla's law puts ahead of this run, if it is not too large for the budget."""
    ours = AdjustedLaw(CHINCHILLA, unique).loss(parameters, tokens)
    for index, (name, (size, seen)) in reversed(list(enumerate(PRETRAINED.items()))):
        affordable = size <= 1.25 * parameters or (not index and parameters * tokens / size >= _LEAST_TOKENS)
        if affordable and CHINCHILLA.loss(size, seen) < ours:
            return (
                f"Continuing a pretrained model is the better buy, unless your text is unlike the web's or the model "
                f"must be all your own. {name} has had {_times(size * seen / (parameters * tokens))} times this "
                f"compute, and by Chinchilla's law it starts at a lower loss ({CHINCHILLA.loss(size, seen):.2f}) "
                f"than this run would reach by that law ({ours:.2f}):\nstoker train DATA --out run --from {name}"
            )
    return None
