"""Batches that the model writes itself: the engine samples on the live weights, and the reward scores the completions.

Prompts and the engine's noise come from a sample's index, so a batch is a function of the weights and that index.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import hardware
from stoker.checkpoint.run_folder import RunFolder
from stoker.data.sampler import permute
from stoker.engine import NOT_FINITE, Engine
from stoker.engine.kv_cache import cache_bytes_per_token
from stoker.engine.loading import LoadedModel
from stoker.engine.output import Delta
from stoker.engine.sampling import Sampling, child_seed
from stoker.errors import StokerError
from stoker.messages import log
from stoker.model import Transformer
from stoker.report.history import History
from stoker.tokenizer import Tokenizer
from stoker.training.callback import Callback, Rewarded, RunContext, StepRecord
from stoker.training.guard.spike_detector import LAG
from stoker.training.methods.grpo import LENGTH_MULTIPLE, ReinforceSettings, padded_length
from stoker.training.methods.grpo.rewards import Reward
from stoker.training.prompts import PromptRecord
from stoker.training.trainer import Trainer

_CACHE_SHARE = 0.2  # of the device's memory, at most: the training step needs the rest
_MAX_SEQUENCES = 512
_PATIENCE = 20  # steps in a row with nothing to learn from, before a warning
_ORDER_SEED, _DROPOUT_SEED = -1, -2  # they keep those seeds apart from the groups', which count from 0


class Policy:
    """An engine that reads the trainer's own weights, so an update needs no copy."""

    def __init__(self, trainer: Trainer, tokenizer: Tokenizer, options: ReinforceSettings) -> None:
        settings = trainer.settings
        self._model, self._tokenizer, self._options, self._context = trainer.model, tokenizer, options, settings.context
        self._graphed = settings.train.cuda_graph and trainer.device.type == "cuda"
        self.network = self._current_network()
        sequences = min(_MAX_SEQUENCES, max(64, settings.train.batch_size // settings.parallel.data))
        cache_bytes = int(_CACHE_SHARE * hardware.memory_bytes(trainer.device))
        affordable_tokens = cache_bytes // max(1, cache_bytes_per_token(self.network))
        sequence_tokens = settings.context + 2 * LENGTH_MULTIPLE  # in whole blocks, with one to spare
        engine = {
            "max_sequences": sequences,
            "context": settings.context,
            "cuda_graphs": settings.train.cuda_graph,
            "cache_tokens": max(sequence_tokens, min(sequences * sequence_tokens, affordable_tokens)),
            "prefix_cache": False,  # a group still shares its prompt, but no prefix outlives an update
        }
        self.network.eval()
        self._engine = Engine(LoadedModel(self.network, tokenizer, settings.kernels), settings={"engine": engine})
        self.network.train()

    def _current_network(self) -> Transformer:
        """Always the same module, with the latest weights. All ranks must call this together."""
        return self._model.whole(fixed_addresses=self._graphed)

    def complete(self, records: Sequence[PromptRecord], seeds: Sequence[int] | None = None) -> list[Delta]:
        """Sample a group of completions for each prompt, or without `seeds` write its one likeliest completion."""
        options = self._options
        samplings = [
            Sampling(
                max_tokens=min(options.max_tokens, self._context - len(ids)),
                stop=options.stop + prompt.stops(self._tokenizer),
                temperature=options.temperature if seeds else 0,
                n=options.group if seeds else 1,
                seed=seeds[index] if seeds else 0,
            )
            for index, (prompt, ids) in enumerate(records)
        ]
        network = self._current_network()
        training = network.training
        network.eval()
        try:
            return self._engine.generate([record.ids for record in records], samplings)
        except StokerError as error:
            if str(error) != NOT_FINITE:
                raise
            return [Delta(0, index, [0], "", "error") for sampling in samplings for index in range(sampling.n)]
        finally:
            network.train(training)


def rewards_of(reward: Reward, records: Sequence[PromptRecord], completions: Sequence[Delta]) -> list[float]:
    """Each prompt has as many completions. If the model has diverged they get NaN, which the guard then answers."""
    group = len(completions) // max(1, len(records))
    return [
        math.nan if completion.finish == "error" else reward(records[index // group].prompt, completion.text)
        for index, completion in enumerate(completions)
    ]


def advantages(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """(groups, group): in standard deviations from each group's mean, and 0 in a group whose rewards are all alike."""
    above_least = rewards - rewards.min(1, keepdims=True)  # exactly 0 among equals, which a mean would not give
    deviation = above_least.std(1, keepdims=True)
    return (above_least - above_least.mean(1, keepdims=True)) / np.where(deviation > 0, deviation, 1)


class PromptSampler:
    """Which prompt each sample answers. A group is consecutive samples, and each pass takes a new order."""

    def __init__(self, records: Sequence[PromptRecord], seed: int, group: int) -> None:
        self.records, self._seed, self._group = records, seed, group

    def of_groups(self, groups: Sequence[int]) -> list[PromptRecord]:
        size = len(self.records)
        pass_seeds = np.array([child_seed(self._seed, _ORDER_SEED, group // size) for group in groups], np.uint64)
        order = permute(np.array([group % size for group in groups], np.uint64), size, pass_seeds)
        return [self.records[index] for index in order.tolist()]

    def rows(self, first: int, count: int) -> tuple[NDArray[Any], ...]:
        """The prompts alone, for the guard to show: their completions went with the weights that wrote them."""
        records = self.of_groups([sample // self._group for sample in range(first, first + count)])
        tokens = np.full((count, max(len(record.ids) for record in records)), -1)
        for row, record in zip(tokens, records, strict=True):
            row[: len(record.ids)] = record.ids
        return tokens, np.full_like(tokens, -1), np.zeros(count, np.int32)


class Rollouts(Callback):
    """The rows of each step, and their statistics. All ranks ask for rows together, each for its own."""

    policy: Policy

    def __init__(
        self, prompts: PromptSampler, reward: Reward, tokenizer: Tokenizer, options: ReinforceSettings
    ) -> None:
        self._prompts, self._reward, self._tokenizer, self._options = prompts, reward, tokenizer, options
        self._metrics: dict[int, dict[str, float]] = {}  # by step, until its record has come back from the device
        self._idle_steps = 0

    def setup(self, trainer: Trainer) -> None:
        self._trainer, self.policy = trainer, Policy(trainer, self._tokenizer, self._options)

    def rows(self, first: int, count: int) -> tuple[NDArray[Any], ...]:
        """Tokens, targets, dropout seeds and advantages. Whole groups are sampled, even if only a part is wanted."""
        if not hasattr(self, "policy"):  # a new trainer wants some text to start a prefix from
            return self._prompts.rows(first, count)
        size, seed = self._options.group, self._trainer.settings.train.seed
        groups = range(first // size, math.ceil((first + count) / size))
        records = self._prompts.of_groups(groups)
        completions = self.policy.complete(records, [child_seed(seed, group) for group in groups])
        rewards = np.array(rewards_of(self._reward, records, completions)).reshape(-1, size)

        wanted = slice(first % size, first % size + count)
        alike = np.ptp(rewards, axis=1).repeat(size) == 0
        self._record_metrics(rewards.flatten()[wanted], alike[wanted], completions[wanted])
        prompts = [record.ids for record in records for _ in range(size)]
        tokens, targets = self._padded(prompts[wanted], [completion.tokens for completion in completions[wanted]])
        seeds = [child_seed(seed, _DROPOUT_SEED, sample) >> 32 for sample in range(first, first + count)]
        return tokens, targets, np.array(seeds, np.int32), advantages(rewards).flatten()[wanted].astype(np.float32)

    def _padded(
        self, prompts: list[list[int]], completions: list[list[int]]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """On a GPU every batch has one shape, which a graph needs. A CPU gains more from the shortest that fits."""
        sequences = [prompt + completion[:-1] for prompt, completion in zip(prompts, completions, strict=True)]
        length = self._trainer.settings.context
        if self._trainer.device.type == "cpu":
            length = min(length, padded_length(max(map(len, sequences))))
        tokens, targets = np.zeros((len(prompts), length), np.int64), np.full((len(prompts), length), -1, np.int64)
        for row, (sequence, completion) in enumerate(zip(sequences, completions, strict=True)):
            tokens[row, : len(sequence)] = sequence
            targets[row, len(sequence) - len(completion) : len(sequence)] = completion
        return tokens, targets

    def _record_metrics(self, rewards: NDArray[np.float64], alike: NDArray[np.bool_], completions: list[Delta]) -> None:
        """They go under the next step. Whatever else asks for rows does so before that step, and is overwritten."""
        own = {
            "reward": rewards.mean(),
            "completion_tokens": np.mean([len(completion.tokens) for completion in completions]),
            "cut_short": np.mean([completion.finish == "length" for completion in completions]),
            "groups_alike": alike.mean(),
        }
        step = self._trainer.state.step + 1
        means = np.mean(self._trainer.dist.gather(list(own.values())), 0)
        self._metrics[step] = dict(zip(own, means.tolist(), strict=True))
        self._metrics.pop(step - 2 * LAG, None)

    def metrics(self, record: StepRecord) -> dict[str, float]:
        metrics, kl_weight = self._metrics[record.step], self._options.kl
        return metrics | {"kl": record.loss / kl_weight} if kl_weight else metrics

    def on_step_end(self, record: StepRecord) -> None:
        metrics = self._metrics[record.step]
        self._idle_steps = self._idle_steps + 1 if metrics["groups_alike"] == 1 else 0
        if self._idle_steps == _PATIENCE:
            log.warning(
                f"For {_PATIENCE} steps, all completions of a prompt have had the same reward "
                f"({metrics['reward']:.3g} on average), so there is nothing to learn from. "
                "The prompts may be too hard or too easy, or reinforce.max_tokens too low."
            )


class HeldOutReward(Callback):
    """Scores the likeliest completion of each held-out prompt, by which the best checkpoint is chosen.

    It does so before the first step, and whenever the run validates.
    """

    def __init__(self, records: Sequence[PromptRecord], policy: Policy, reward: Reward, run: RunContext) -> None:
        self._records, self._policy, self._reward = records, policy, reward
        self._plan, self._logger = run.plan, run.logger

    def on_train_start(self, trainer: Trainer) -> None:
        if not trainer.state.step:
            self._score(trainer)

    def on_sync(self, trainer: Trainer) -> None:
        if val := trainer.state.val:
            trainer.state.val = Rewarded(**asdict(val), reward=self._score(trainer))
            if trainer.state.step == self._plan.steps and (run := self._logger.run):
                _warn_of_no_gain(run)

    def _score(self, trainer: Trainer) -> float:
        step, own = trainer.state.step, self._records[trainer.dist.rank :: trainer.dist.world_size]
        own_sum = math.fsum(rewards_of(self._reward, own, self._policy.complete(own)))
        reward = math.fsum(total for (total,) in trainer.dist.gather([own_sum])) / len(self._records)
        trainer.require_finite(reward, step)
        self._logger.event("reward", step=step, reward=reward, prompts=len(self._records))
        self._logger.tracker.scalars(step, {"validation/reward": reward})
        log.info("step %d: held-out reward %.4g", step, reward)
        return reward


def _warn_of_no_gain(run: RunFolder) -> None:
    rewards = {event.step: event.reward for event in History(run.path, "").rewards}
    before = rewards.pop(0, -math.inf)
    best = max(rewards.values())
    if before >= best:
        log.warning(
            f"The held-out reward was {before:.4g} before the run, and at best {best:.4g} in it. If it fell, lower "
            "optimizer.lr or raise train.batch_size. If it stood still, train for longer."
        )
