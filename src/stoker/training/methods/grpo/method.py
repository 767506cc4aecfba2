"""A run with a reward, as the trainer sees it."""

from stoker.data import Dataset
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.scoring import Windows
from stoker.training.base import open_start
from stoker.training.callbacks.builtin import EventLogger
from stoker.training.methods.base import TrainingMethod, on_base
from stoker.training.methods.grpo.detector import NonFiniteDetector
from stoker.training.methods.grpo.objective import GRPOLoss
from stoker.training.methods.grpo.records import read_problems
from stoker.training.methods.grpo.rewards import Function, Reward
from stoker.training.methods.grpo.rollouts import PromptSampler, Rollouts
from stoker.training.methods.grpo.validation import HeldOutReward
from stoker.training.settings import RunSettings
from stoker.training.trainer import Callback, Trainer


def grpo_method(settings: RunSettings, data: Dataset, function: Function | None) -> TrainingMethod:
    """The validation loss is that of the held-out prompts' own text, so it shows drift and not progress."""
    tokenizer, how = data.tokenizer, settings.reinforce
    base = open_start(settings)
    assert how.reward and base
    reward, (train, val) = Reward(how.reward, function), (read_problems(data, side) for side in ("train", "val"))
    reward.survey(prompt for prompt, _ in [*train, *val])
    syllabus = PromptSampler(train, settings)
    rollouts = Rollouts(syllabus, reward, tokenizer)
    objective = GRPOLoss(how, tokenizer.vocab_size, settings.model.logit_cap)
    texts = (tokenizer.encode_array(prompt.text) for prompt, _ in val)
    windows = Windows(texts, data.val.text_bytes, tokenizer, settings.context) if val else None
    if windows and not windows.tokens:
        raise StokerError("Every held-out prompt is a single token, which is too short to score. Use longer prompts.")
    log.info(
        "Reward: %s, on %s and %s held out. A step samples %d completions of each of %d.",
        *(how.reward, plural(len(train), "prompt"), f"{len(val):,}", how.group, settings.train.batch_size // how.group),
    )

    def attach(trainer: Trainer) -> None:
        rollouts.attach(trainer)
        objective.anchor(rollouts.policy.network)

    def held_out(trainer: Trainer, steps: int, logger: EventLogger) -> Callback:
        return HeldOutReward(val, rollouts.policy, reward, trainer, steps, logger)

    scoring = [held_out] if val else []
    method = TrainingMethod(
        tokenizer,
        rollouts,
        objective,
        windows,
        (val or train)[0].ids,
        callbacks=(*scoring, lambda *_: rollouts),
        attach=attach,
        notes=rollouts.notes,
        blamed=syllabus,
        detector=NonFiniteDetector,
    )
    return on_base(method, base, {}, settings)
