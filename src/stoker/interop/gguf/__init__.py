"""GGUF files, for llama.cpp and Ollama. This imports the `gguf` package, so it is imported only when needed."""

from stoker.interop.gguf.vocabulary import tokenizer_obstacle
from stoker.interop.gguf.writing import require_free, write_file

__all__ = ["require_free", "tokenizer_obstacle", "write_file"]
