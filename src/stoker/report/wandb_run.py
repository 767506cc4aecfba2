"""One Weights & Biases run for each run folder, however many jobs it takes."""

import html
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoker.checkpoint.folder import replace_text
from stoker.errors import StokerError


class WandbRun:
    """W&B drops a row whose own step goes backwards, as ours does after a rollback. So ours is a column of the row."""

    name = "Weights & Biases"

    def __init__(self, run: Path, project: str, settings: Mapping[str, Any]) -> None:
        import wandb

        identity = run / "wandb" / "id.txt"
        if not identity.exists():
            identity.parent.mkdir(exist_ok=True)
            replace_text(identity, secrets.token_hex(8))
        try:
            self._run = wandb.init(
                project=project,
                name=run.resolve().name,
                id=identity.read_text(encoding="utf-8").strip(),
                resume="allow",
                dir=run,
                settings=wandb.Settings(console="off"),  # it would take over stderr, and break the progress bar
            )
        except wandb.Error as error:
            raise StokerError(
                f"Weights & Biases could not start: {str(error).rstrip('.')}. "
                "Check the project's name and `wandb login`, or set WANDB_MODE=offline."
            ) from None
        self._run.config.update(dict(settings), allow_val_change=True)  # a continued run may have a larger budget
        self._run.define_metric("*", step_metric="step")
        self._html = wandb.Html

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({**values, "step": step})

    def text(self, step: int, name: str, text: str) -> None:
        self._run.log({name: self._html(f"<pre>{html.escape(text)}</pre>", inject=False), "step": step})

    def rewind(self, step: int) -> None:
        """W&B keeps the rows of undone steps, so this marks the place where its curves double back."""
        self._run.log({"resumed_from": step, "step": step})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
