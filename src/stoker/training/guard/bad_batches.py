"""Shows the user the batches that the guard blames."""

from collections.abc import Sequence
from pathlib import Path

from stoker.data.sampler import BatchSource
from stoker.tokenizer import Tokenizer

_EXCERPT_SAMPLES, _EXCERPT_CHARACTERS = 4, 240


class BadBatchWriter:
    def __init__(self, folder: Path, sampler: BatchSource, tokenizer: Tokenizer) -> None:
        self._folder, self._sampler, self._tokenizer = folder, sampler, tokenizer

    def _text(self, sample: int) -> str:
        tokens, targets = (each[0].tolist() for each in self._sampler.rows(sample, 1)[:2])
        return self._tokenizer.decode([token for token in (*tokens, targets[-1]) if token >= 0])

    def excerpt(self, first: int, end: int) -> str:
        """The start of a few samples, evenly spread."""
        samples = range(first, end, -(-(end - first) // _EXCERPT_SAMPLES))
        return "\n".join(f"[{sample}] {self._text(sample)[:_EXCERPT_CHARACTERS]}" for sample in samples)

    def write(self, batches: Sequence[tuple[int, int]]) -> Path:
        """The whole text of these ranges of samples."""
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"samples-{batches[0][0]}-{batches[-1][1]}.txt"
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for first, end in batches:
                file.writelines(f"===== sample {sample}\n{self._text(sample)}\n" for sample in range(first, end))
        return path
