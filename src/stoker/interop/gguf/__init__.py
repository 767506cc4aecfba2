"""GGUF files, for llama.cpp and Ollama. Only an export imports this, and with it the `gguf` package."""

from stoker.interop.gguf.writing import require_free, write_file

__all__ = ["require_free", "write_file"]
