"""Any MODEL as a model of lm-evaluation-harness (Gao et al. 2024), registered there as "stoker"."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import xxhash
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from stoker import hardware
from stoker.corpus import Source
from stoker.engine import Engine, LanguageModel, Sampling, load
from stoker.engine.loading import prompt_ids
from stoker.engine.sampling import child_seed
from stoker.errors import StokerError
from stoker.kernels.backend import use
from stoker.messages import log, plural
from stoker.model import eval_mode
from stoker.scoring.accuracy import likelihoods
from stoker.scoring.likelihood import Likelihood, Request

_MAX_TOKENS = 256  # the harness's own default
# Options of transformers' `generate`, at the values with which they change nothing.
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "length_penalty": 1, "no_repeat_ngram_size": 0, "top_k": -1}
_NEUTRAL |= {"min_new_tokens": 0, "min_p": 0, "typical_p": 1, "early_stopping": False, "use_cache": True}
# The harness wants a chat as text, and here text never spells a control token. So a chat travels as JSON after this.
_CHAT = "\U0010fffbchat:"


@register_model("stoker")
class StokerLM(TemplateLM):  # type: ignore[misc]
    """Tokens, windows and truncation are those of the harness's `hf` model, so that figures compare.

    Stoker chooses the batches, so `batch_size` and `max_batch_size` change nothing.
    """

    def __init__(
        self,
        pretrained: Source | LanguageModel,
        context: int | None = None,
        device: str | None = None,
        precision: str = "auto",
        kernels: str = "auto",
        seed: int = 0,
        batch_size: object = None,
        max_batch_size: object = None,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, LanguageModel):
            pretrained = load(pretrained, device=device or "auto", precision=precision, kernels=kernels)
        self.model, self._seed = pretrained, seed
        self._tokenizer, self._device = pretrained.tokenizer, pretrained.device
        self.max_length = pretrained.network.spec.context if context is None else context
        if not 2 <= self.max_length <= (most := pretrained.network.spec.context):
            raise StokerError(f"--context must be from 2 to the model's own, {most:,}.")

    @cached_property
    def eot_token_id(self) -> int:
        return self._named_token("eos_token", "bos_token")

    @cached_property
    def prefix_token_id(self) -> int:
        return self._named_token("bos_token", "eos_token")

    def _named_token(self, *roles: str) -> int:
        """The harness goes by the tokenizer's own names, whatever ids config.json gives."""
        named = self._tokenizer.template_tokens
        ids = {token["content"]: token["id"] for token in self._tokenizer.parts()["added_tokens"]}
        return next((ids[named[role]] for role in roles if named.get(role) in ids), self._tokenizer.opening()[0])

    @property
    def tokenizer_name(self) -> str:
        """It names the harness's cache of prompts."""
        return "stoker-" + xxhash.xxh3_64_hexdigest(self._tokenizer.definition.encode())

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._tokenizer.chat_template if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without `add_generation_prompt`, the last message is the start of the reply."""
        begun = "" if add_generation_prompt else chat_history[-1]["content"]
        return _CHAT + json.dumps(chat_history if add_generation_prompt else chat_history[:-1]) + begun

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if string.startswith(_CHAT):
            messages, end = json.JSONDecoder().raw_decode(string, len(_CHAT))
            return self._tokenizer.encode_chat(messages) + self._tokenizer.encode(string[end:])
        prefix = [] if add_special_tokens is False else self._tokenizer.prompt_prefix
        return prefix + self._tokenizer.encode(string)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The harness scores white space at a context's end with the continuation, and so the end of a template too."""
        before, after = super()._encode_pair(context, continuation)
        while context.startswith(_CHAT) and len(before) > 1 and self._tokenizer.token_bytes(before[-1]).isspace():
            after.insert(0, before.pop())
        return before, after

    def _score(self, requests: list[Request]) -> list[Likelihood]:
        if any(not 0 < len(request.continuation) <= self.max_length for request in requests):
            raise StokerError(
                f"A continuation has no tokens of its own, or more than the {self.max_length:,} in sight."
            )
        if cut := sum(request.length > self.max_length for request in requests):
            log.warning("In %s, the model sees only the last %d tokens.", plural(cut, "request"), self.max_length)
        with use(self.model.kernels), hardware.current(self.model.device), eval_mode(self.model.network):
            return likelihoods(self.model.transformer, [request.within(self.max_length) for request in requests])

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        found = self._score([Request(tuple(ids or [self.prefix_token_id]), tuple(more)) for _, ids, more in requests])
        return [(each.logprob, each.greedy) for each in found]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        """Each token is predicted once, and a text's last window is filled from the left."""
        owners, windows = list[int](), list[Request]()
        size, sums = self.max_length, [0.0] * len(requests)
        for owner, request in enumerate(requests):
            ids = (self.prefix_token_id, *self.tok_encode(request.args[0]))
            for at in range(1, len(ids), size):
                owners.append(owner)
                windows.append(Request(ids[max(0, at - size) : at], ids[at : at + size]).within(size))
        for owner, found in zip(owners, self._score(windows), strict=True):
            sums[owner] += found.logprob
        return sums

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        prompts, samplings = [], []
        for number, (text, options) in enumerate(request.args for request in requests):
            sampling = self._sampling(options, number, text.startswith(_CHAT))
            samplings.append(sampling)
            room = self.max_length - (sampling.max_tokens or 0)
            if room < 1:
                raise StokerError(
                    f"The task's {sampling.max_tokens} new tokens leave no room in a context of {self.max_length}. "
                    "Lower them with --gen_kwargs max_gen_toks=N."
                )
            prompts.append((self.tok_encode(text) or prompt_ids(self._tokenizer, ""))[-room:])
        lengths = [len(ids) + (sampling.max_tokens or 0) for ids, sampling in zip(prompts, samplings, strict=True)]
        engine = Engine(self.model, settings={"engine.context": max([2, *lengths])})
        return [delta.text for delta in engine.generate(prompts, samplings)]

    def _sampling(self, asked: Mapping[str, Any], number: int, chat: bool) -> Sampling:
        options = dict(normalize_gen_kwargs(dict(asked), _MAX_TOKENS))
        stops = [stop for stop in options.pop("until") if stop]
        if chat:
            stops += self._tokenizer.chat_stops
        own = {"max_tokens": options.pop("max_gen_toks"), "stop": stops, "seed": child_seed(self._seed, number)}
        if not options.pop("do_sample"):
            own["temperature"] = 0
        for name, neutral in _NEUTRAL.items():
            if options.get(name) == neutral:
                del options[name]
        if unknown := options.keys() - Sampling.model_fields.keys():
            raise StokerError(f"The task's generation_kwargs have {', '.join(sorted(unknown))}, which Stoker lacks.")
        return Sampling.parse(options | own)


def run(model: Source, flags: Sequence[str], device: str = "auto", **options: Any) -> None:
    """The harness's own command line, with this model."""
    from lm_eval.__main__ import cli_evaluate

    if not flags:
        raise StokerError("Name the harness's tasks, as in: stoker harness MODEL --tasks hellaswag.")
    arguments = json.dumps({"pretrained": os.fspath(model), **options})
    sys.argv = ["lm-eval", "run", "--model", "stoker", "--model_args", arguments, "--device", device, *flags]
    cli_evaluate()
