import json
import lzma

import pytest
import sentencepiece

from stoker import StokerError
from stoker.tokenizer import open_tokenizer
from support import prose


def read(path):
    with lzma.open(path, "rt", encoding="utf-8", newline="\n") as lines:
        return [json.loads(line)["text"] for line in lines]


@pytest.fixture(scope="session")
def udhr(shared_data):
    return read(shared_data / "udhr.jsonl.xz")


@pytest.fixture(scope="session")
def python_docs(shared_data):
    return read(shared_data / "corpus" / "python_docs.jsonl.xz")


@pytest.fixture(scope="session")
def published():
    def fetch(name, several_documents=True):
        try:
            return open_tokenizer(name, several_documents)
        except StokerError as error:
            if "hub did not give it" not in str(error):
                raise
            pytest.skip(f"needs {name} from the Hugging Face hub")

    return fetch


@pytest.fixture(scope="session")
def sentencepiece_model(tmp_path_factory):
    """Trains a model, by default a lossless one in Llama 2's manner, and gives its path."""

    def train(model_type, text=None, **options):
        prefix = tmp_path_factory.mktemp("sentencepiece") / "pieces"
        lossless = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
        sentencepiece.SentencePieceTrainer.Train(
            sentence_iterator=iter((text or prose(0, 300)).splitlines()),
            model_prefix=prefix,
            model_type=model_type,
            **{"vocab_size": 400, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1} | lossless | options,
        )
        return prefix.with_suffix(".model")

    return train
