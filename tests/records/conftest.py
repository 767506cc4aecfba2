import json
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import stoker
from preparing import listing
from stoker.data import Dataset

INPUTS = Path(__file__).parent / "inputs"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


@pytest.fixture(scope="session")
def inputs():
    return INPUTS


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """The files of a model that has a token for each byte, and ChatML as its template."""
    folder = tmp_path_factory.mktemp("chatml")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: at for at, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.save(str(folder / "tokenizer.json"))
    template = (INPUTS / "templates/chatml.jinja").read_text()
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": template}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 259, "eos_token_id": 258}))
    return str(folder)


class Seen:
    """Prepared data, decoded from its token streams. What is learnt stands in brackets."""

    def __init__(self, folder):
        self.data, self.kept, self.dropped = Dataset(folder), listing(folder), listing(folder, dropped=True)
        self.train, self.val = self._decoded(self.data.train), self._decoded(self.data.val)
        self.texts = self.train + self.val
        self.whole = "\n".join(self.texts)

    def _decoded(self, stream):
        decode, edges, texts = self.data.tokenizer.decode, stream.edges().tolist(), []
        replies = stream.replies().reshape(-1, 2) if stream.has_replies else np.empty((0, 2), int)
        for start, stop in pairwise(edges):
            cuts = [start, *replies[(replies[:, 0] >= start) & (replies[:, 0] < stop)].ravel().tolist(), stop]
            parts = [decode(stream.read(a, b).tolist()) if a < b else "" for a, b in pairwise(cuts)]
            texts.append("".join(f"⟦{part}⟧" if at % 2 else part for at, part in enumerate(parts)))
        return texts


@pytest.fixture
def see(chat_model, tmp_path):
    numbers = count()

    def prepare(source, held=0, settings=None, **options):
        out, given = tmp_path / f"data-{next(numbers)}", {"data.val_fraction": held} | (settings or {})
        stoker.prepare(source, out, settings=given, **{"tokenizer": chat_model} | options)
        return Seen(out)

    return prepare
