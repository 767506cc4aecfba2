"""The reward on held-out prompts, by which the best checkpoint is chosen."""

import math
from collections.abc import Sequence
from dataclasses import asdict

from stoker.checkpoint.run_folder import RunFolder
from stoker.messages import log
from stoker.report.history import History
from stoker.training.callback import Callback, Rewarded
from stoker.training.callbacks.builtin import EventLogger
from stoker.training.methods.grpo.records import PromptRecord
from stoker.training.methods.grpo.rewards import Reward
from stoker.training.methods.grpo.rollouts import Policy, scored
from stoker.training.trainer import Trainer


def _warn_of_no_gain(run: RunFolder) -> None:
    rewards = {event.step: event.reward for event in History(run.path, "").rewards}
    if (first := rewards.pop(0, -math.inf)) >= (best := max(rewards.values())):
        log.warning(
            "The held-out reward was %.4g before the run, and at best %.4g in it. If it fell, lower optimizer.lr or "
            "raise train.batch_size. If it stood still, train for longer.",
            *(first, best),
        )


class HeldOutReward(Callback):
    """Scores the likeliest completion of each prompt: before the first step, and whenever the run validates."""

    def __init__(
        self,
        problems: Sequence[PromptRecord],
        policy: Policy,
        reward: Reward,
        trainer: Trainer,
        steps: int,
        logger: EventLogger,
    ) -> None:
        self._count, self._mine = len(problems), problems[trainer.ranks.rank :: trainer.ranks.world_size]
        self._policy, self._reward, self._steps, self._logger = policy, reward, steps, logger
        if not trainer.state.step:
            self._score(trainer)

    def on_sync(self, trainer: Trainer) -> None:
        if val := trainer.state.val:
            trainer.state.val = Rewarded(**asdict(val), reward=self._score(trainer))
            if trainer.state.step == self._steps and (run := self._logger.run):
                _warn_of_no_gain(run)

    def _score(self, trainer: Trainer) -> float:
        step, mine = trainer.state.step, scored(self._reward, self._mine, self._policy.complete(self._mine))
        reward = math.fsum(each for (each,) in trainer.ranks.gather([math.fsum(mine)])) / self._count
        trainer.require_finite(reward, step)
        self._logger.event("reward", step=step, reward=reward, prompts=self._count)
        self._logger.tracker.scalars(step, {"validation/reward": reward})
        log.info("step %d: held-out reward %.4g", step, reward)
        return reward
