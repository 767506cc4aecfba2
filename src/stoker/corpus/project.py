"""What a project's folder holds besides its text: ignored, vendored and generated files, and secrets."""

from stoker.corpus.unpacking import Stream


def left_out(stream: Stream) -> str:
    """Why the stream stays out ("ignored", "vendored", "generated" or "secret"), or "" if it is to be read."""
    return stream.file.left_out
