"""The tasks of a run. Their requests are made once, so that no GPU waits for a tokenizer at each evaluation."""

import logging
import math
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import datasets
import numpy as np
import tokenizers
import xxhash
from lm_eval import evaluator, utils
from lm_eval.api import metrics
from lm_eval.api.model import TemplateLM

from megatron_ext.common import text
from megatron_ext.common.errors import InputError
from megatron_ext.config.schema import Config
from megatron_ext.hf.tokenizer import exported_files
from megatron_ext.tasks import loading
from megatron_ext.tasks.errors import blaming
from megatron_ext.tasks.requests import Request
from megatron_ext.tokenizer import HUGGING_FACE_FILE, Tokenizer

# A continuation's log-likelihood, and whether greedy decoding would give it.
Answer = tuple[float, bool]
# For a standard error that has no formula. The harness's own 100,000 would keep every GPU waiting for minutes.
_RESAMPLES = 1000


def _bootstrap(metric: Callable[[Sequence[Any]], float], items: Sequence[Any], iters: int) -> float:
    """The harness's own draws, without the processes that it would fork from a rank."""
    try:
        return float(metrics.sample_stddev(metrics._bootstrap_internal(metric, iters)((0, items))))
    except OverflowError:
        return math.inf


@contextmanager
def _as_a_guest() -> Iterator[None]:
    """The harness gets its own default seeds and no terminal, and the global generators stay as they were."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(1234)
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            mock.patch("lm_eval.api.task.tqdm", lambda docs, **_: docs),
            mock.patch("lm_eval.api.metrics.bootstrap_stderr", _bootstrap),
        ):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


class _Model(TemplateLM):
    """Turns each text into requests when it first meets it, and answers from `answers`."""

    def __init__(self, tokenizer: Tokenizer, seq_length: int, heartbeat: Callable[[], None]) -> None:
        super().__init__()
        # The export's tokenizer, so that the scores are those of the export.
        self._encoder = tokenizers.Tokenizer.from_buffer(exported_files(tokenizer)[HUGGING_FACE_FILE])
        self._encoder.no_truncation()
        self._encoder.no_padding()
        self._tokenizer, self._seq_length, self._heartbeat = tokenizer, seq_length, heartbeat
        self._prefix = self._encoder.decode([self.prefix_token_id], skip_special_tokens=False)
        self._known: dict[tuple[str, ...], list[int]] = {}
        self.requests: list[Request] = []
        self.answers: Sequence[Answer] | None = None
        self.truncated = 0

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eod

    @property
    def prefix_token_id(self) -> int:
        bos = self._tokenizer.own_bos()
        return self._tokenizer.eod if bos is None else bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        self._heartbeat()
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._prefix)
        return self._encoder.encode(string, add_special_tokens=add_special_tokens).ids

    def _add(self, context: list[int], continuation: list[int]) -> int:
        if len(continuation) > self._seq_length:
            raise InputError(
                f"--eval-tasks has an answer of {len(continuation):,} tokens, which is more than --seq-length; "
                "leave that task out"
            )
        tokens = context + continuation
        self.truncated += len(tokens) > self._seq_length + 1
        self.requests.append(Request(np.array(tokens[-self._seq_length - 1 :], np.int32), len(continuation)))
        return len(self.requests) - 1

    def _answer(self, texts: tuple[str, ...]) -> Answer:
        parts = [self.answers[index] for index in self._known[texts]] if self.answers else [(-1.0, False)]
        return sum(value for value, _ in parts), all(greedy for _, greedy in parts)

    def _loglikelihood_tokens(self, requests: list[Any], **kwargs: Any) -> list[Answer]:
        for texts, context, continuation in requests:
            self._known[texts] = [self._add(context, continuation)] if continuation else []
        return []

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[Answer]:
        new = {request.args: request for request in requests if request.args not in self._known}
        super().loglikelihood(list(new.values()), disable_tqdm=True)
        return [self._answer(request.args) for request in requests]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        for texts in (request.args for request in requests if request.args not in self._known):
            tokens = self.tok_encode(texts[0])
            windows = utils.get_rolling_token_windows(tokens, self.prefix_token_id, self._seq_length, context_len=1)
            self._known[texts] = [self._add(*utils.make_disjoint_window(window)) for window in windows]
        return [self._answer(request.args)[0] for request in requests]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        raise InputError("--eval-tasks has a task that generates; run it on the model that `export-hf` makes")


class Suite:
    """Loading scores made-up answers once, so that a task that cannot be scored fails before the training."""

    def __init__(self, config: Config, tokenizer: Tokenizer, heartbeat: Callable[[], None] = lambda: None) -> None:
        self._flags, self._model = config.evaluation, _Model(tokenizer, config.model.seq_length, heartbeat)
        self.requests = self._model.requests
        # For each task, a digest of what it asks.
        self.digests: dict[str, str] = {}
        with _as_a_guest():
            self._loaded, self._unused = loading.load(self._flags)
            for name, task in self._loaded["tasks"].items():
                with blaming(name):
                    self._evaluate({"tasks": {name: task}}, resamples=2)
                task.build_all_requests = lambda **_: None
                asked = (config.model.seq_length, [instance.args for instance in task.instances])
                self.digests[name] = xxhash.xxh32_hexdigest(ascii(asked).encode())
        for name, group in self._loaded["groups"].items():
            members = [self.digests[task.task_name] for task in group.get_all_tasks()]
            self.digests[name] = xxhash.xxh32_hexdigest(" ".join(members).encode())

    def describe(self) -> str:
        tokens = text.count(sum(len(request.tokens) - 1 for request in self.requests))
        cut = f"; {self._model.truncated:,} lose their start to --seq-length" if self._model.truncated else ""
        tasks, requests = text.plural(len(self._loaded["tasks"]), "task"), text.plural(len(self.requests), "request")
        unused = "".join(f"\nleft out, as it defines no task and none includes it: {path}" for path in self._unused)
        return f"{tasks}: {requests} of {tokens} tokens{cut}{unused}"

    def scores(self, answers: Sequence[Answer]) -> tuple[dict[str, float], dict[str, float]]:
        """The scores and their standard errors, by `task/metric`, for an answer to each of `requests`."""
        self._model.answers = answers
        for task in self._loaded["tasks"].values():
            for instance in task.instances:
                instance.resps.clear()
        with _as_a_guest():
            results = self._evaluate(self._loaded, _RESAMPLES)
        scores: dict[str, float] = {}
        errors: dict[str, float] = {}
        for task, values in results.items():
            for key, value in values.items():
                metric, has_filter, filter = key.partition(",")
                if has_filter and isinstance(value, int | float | np.number):
                    name = f"{task}/{metric.removesuffix('_stderr')},{filter}".removesuffix(",none")
                    (errors if metric.endswith("_stderr") else scores)[name] = float(value)
        return scores, errors

    def _evaluate(self, loaded: dict[str, dict[str, Any]], resamples: int) -> dict[str, dict[str, Any]]:
        limit = self._flags.eval_tasks_limit or None
        found = evaluator.evaluate(self._model, loaded, limit=limit, bootstrap_iters=resamples, log_samples=False)
        return found["results"]
