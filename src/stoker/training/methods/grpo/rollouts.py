"""Batches that the model writes itself: the engine samples on the live weights, and the reward scores.

Prompts and the engine's noise come from a sample's index, so a batch is a function of the weights and that index.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker import hardware
from stoker.data.sampler import permute
from stoker.engine import Engine
from stoker.engine.core import NOT_FINITE
from stoker.engine.kv_cache import cache_bytes_per_token
from stoker.engine.loading import LoadedModel
from stoker.engine.output import Delta
from stoker.engine.sampling import Sampling, child_seed
from stoker.errors import StokerError
from stoker.messages import log
from stoker.model import Transformer
from stoker.parallel.assembly import Assembly
from stoker.tokenizer import Tokenizer
from stoker.training.callback import Callback, StepRecord
from stoker.training.guard.spike_detector import LAG
from stoker.training.methods.grpo.objective import advantages
from stoker.training.methods.grpo.records import PromptRecord
from stoker.training.methods.grpo.rewards import Reward
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer

LENGTH_MULTIPLE = 16
_CACHE_SHARE = 0.2  # of the device's memory, at most: the training step needs the rest
_MOST_SEQUENCES = 512
_PATIENCE = 20  # steps in a row with nothing to learn from, before a warning


class Policy:
    """An engine that reads the trainer's own weights, so an update needs no copy."""

    def __init__(self, trainer: Trainer, tokenizer: Tokenizer) -> None:
        self._model, self._tokenizer, settings = trainer.model, tokenizer, trainer.settings
        self._settings, self._context = settings.reinforce, settings.context
        network = self._model.stages[0] if isinstance(self._model, Assembly) else self._model
        assert isinstance(network, Transformer)
        self.network = network
        sequences = min(_MOST_SEQUENCES, max(64, settings.train.batch_size // settings.parallel.data))
        room = int(_CACHE_SHARE * hardware.memory_bytes(trainer.device)) // max(1, cache_bytes_per_token(network))
        each = settings.context + 2 * LENGTH_MULTIPLE  # in whole blocks, with one to spare
        engine = {"max_sequences": sequences, "context": settings.context, "cuda_graphs": settings.train.cuda_graph}
        engine["cache_tokens"] = max(each, min(sequences * each, room))
        engine["prefix_cache"] = False  # a group still shares its prompt, but no prefix outlives an update
        self._ready(training=False)
        self._engine = Engine(LoadedModel(network, tokenizer, settings.kernels), settings={"engine": engine})
        self._ready(training=True)

    def _ready(self, training: bool) -> None:
        if isinstance(self._model, Assembly):
            self._model.zero.wait()  # the engine's graphs skip the hooks that wait for new weights
        self._model.train(training)

    def complete(self, problems: Sequence[PromptRecord], seeds: Sequence[int] | None = None) -> list[Delta]:
        """A group for each problem, or without seeds its one likeliest completion."""
        settings, training = self._settings, self._model.training
        samplings = [
            Sampling(
                max_tokens=min(settings.max_tokens, self._context - len(ids)),
                stop=settings.stop + self._tokenizer.chat_stops * prompt.is_chat,
                temperature=settings.temperature if seeds else 0,
                n=settings.group if seeds else 1,
                seed=seeds[index] if seeds else 0,
            )
            for index, (prompt, ids) in enumerate(problems)
        ]
        self._ready(training=False)
        try:
            return self._engine.generate([ids for _, ids in problems], samplings)
        except StokerError as error:
            if str(error) != NOT_FINITE:
                raise
            return [Delta(0, index, [0], "", "error") for each in samplings for index in range(each.n)]
        finally:
            self._model.train(training)


def scored(reward: Reward, problems: Sequence[PromptRecord], completions: Sequence[Delta]) -> list[float]:
    """Each problem has as many completions. If the model has diverged they get NaN, which the guard then answers."""
    each = len(completions) // max(1, len(problems))
    return [
        math.nan if completion.finish == "error" else reward(problems[at // each].prompt, completion.text)
        for at, completion in enumerate(completions)
    ]


class PromptSampler:
    """Which problem each sample answers. A group is consecutive samples, and each pass takes a new order."""

    def __init__(self, problems: Sequence[PromptRecord], settings: RunSettings) -> None:
        self._problems, self._seed, self._group = problems, settings.train.seed, settings.reinforce.group

    def of_groups(self, groups: Sequence[int]) -> list[PromptRecord]:
        size = len(self._problems)
        keys = np.array([child_seed(self._seed, -1, group // size) for group in groups], np.uint64)
        order = permute(np.array([group % size for group in groups], np.uint64), size, keys)
        return [self._problems[index] for index in order.tolist()]

    def rows(self, first: int, count: int) -> tuple[NDArray[Any], ...]:
        """The prompts alone, for the guard to show: their completions went with the weights that wrote them."""
        problems = self.of_groups([sample // self._group for sample in range(first, first + count)])
        longest = max(len(ids) for _, ids in problems)
        tokens = np.array([[*ids, *[-1] * (longest - len(ids))] for _, ids in problems])
        return tokens, np.full_like(tokens, -1), np.zeros(count, np.int32)


class Rollouts(Callback):
    """All ranks ask for rows together, each for its own."""

    policy: Policy

    def __init__(self, syllabus: PromptSampler, reward: Reward, tokenizer: Tokenizer) -> None:
        self._syllabus, self._reward, self._tokenizer = syllabus, reward, tokenizer
        self._notes: dict[int, dict[str, float]] = {}  # by step, until its record has come back from the device
        self._idle = 0

    def attach(self, trainer: Trainer) -> None:
        self._trainer, self.policy = trainer, Policy(trainer, self._tokenizer)

    def rows(self, first: int, count: int) -> tuple[NDArray[Any], ...]:
        """Tokens, targets, dropout keys and advantages. Whole groups are sampled, even if only a part is wanted."""
        if not hasattr(self, "policy"):  # a new trainer wants some text to start a prefix from
            return self._syllabus.rows(first, count)
        settings = self._trainer.settings
        size, seed = settings.reinforce.group, settings.train.seed
        groups = range(first // size, -(-(first + count) // size))
        problems = self._syllabus.of_groups(groups)
        completions = self.policy.complete(problems, [child_seed(seed, group) for group in groups])
        rewards = np.array(scored(self._reward, problems, completions))
        wanted = slice(first % size, first % size + count)
        gains, completions = advantages(rewards.reshape(-1, size)).flatten()[wanted], completions[wanted]
        prompts = [ids for _, ids in problems for _ in range(size)][wanted]
        alike = np.ptp(rewards.reshape(-1, size), axis=1).repeat(size)[wanted] == 0
        self._note(rewards[wanted], alike, completions)
        keys = np.array([child_seed(seed, -2, sample) >> 32 for sample in range(first, first + count)], np.int32)
        return *self._padded(prompts, [each.tokens for each in completions]), keys, gains.astype(np.float32)

    def _padded(self, prompts: list[list[int]], completions: list[list[int]]) -> NDArray[np.int64]:
        """On a GPU every batch has one shape, which a graph needs. A CPU gains more from the shortest that fits."""
        length = self._trainer.settings.context
        if self._trainer.device == torch.device("cpu"):
            longest = max(len(prompt) + len(written) - 1 for prompt, written in zip(prompts, completions, strict=True))
            length = min(length, longest + -longest % LENGTH_MULTIPLE)
        tokens, targets = both = np.zeros((2, len(prompts), length), np.int64)
        targets[:] = -1
        for row, (prompt, written) in enumerate(zip(prompts, completions, strict=True)):
            end = len(prompt) + len(written) - 1
            tokens[row, :end], targets[row, len(prompt) - 1 : end] = prompt + written[:-1], written
        return both

    def _note(self, rewards: NDArray[np.float64], alike: NDArray[np.bool_], completions: list[Delta]) -> None:
        """Under the next step. Whatever else asks for rows does so before that step does, and is overwritten."""
        mine = {
            "reward": rewards.mean(),
            "completion_tokens": np.mean([len(each.tokens) for each in completions]),
            "cut_short": np.mean([each.finish == "length" for each in completions]),
            "groups_alike": alike.mean(),
        }
        step, means = self._trainer.state.step + 1, np.mean(self._trainer.ranks.gather(list(mine.values())), 0)
        self._notes[step] = dict(zip(mine, means.tolist(), strict=True))
        self._notes.pop(step - 2 * LAG, None)

    def notes(self, record: StepRecord) -> dict[str, float]:
        """What a step's line of the metrics says beside its loss."""
        weight = self._trainer.settings.reinforce.kl
        return self._notes[record.step] | ({"kl": record.loss / weight} if weight else {})

    def on_step_end(self, record: StepRecord) -> None:
        notes = self._notes[record.step]
        self._idle = self._idle + 1 if notes["groups_alike"] == 1 else 0
        if self._idle == _PATIENCE:
            log.warning(
                "For %d steps, all completions of a prompt have had the same reward (%.3g on average), so there is "
                "nothing to learn from. The prompts may be too hard or too easy, or reinforce.max_tokens too low.",
                *(_PATIENCE, notes["reward"]),
            )
