"""What the fields of a record mean, for documents, examples, tasks, prompts and tables alike.

Content is used, metadata is passed over, and a field that could be read in two ways stops the command with its name.
Nothing here reads a file: `corpus.readers.records` brings the records.
"""

from stoker.records.examples import Example
from stoker.records.fields import BadRecord, Reading, Roles, Row, Schema

__all__ = ["BadRecord", "Example", "Reading", "Roles", "Row", "Schema"]
