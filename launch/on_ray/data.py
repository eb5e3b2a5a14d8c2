"""`BatchGenerator`, for Ray Data's `map_batches`."""

import os
import queue
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from enfilade.launch.batch.input import CHAT_FIELDS
from enfilade.launch.batch.prompter import Prompter
from enfilade.launch.batch.results import error_line
from enfilade.launch.console import log_to_stderr
from enfilade.launch.on_ray.pinning import pin, start_pinned
from enfilade.launch.on_ray.placing import for_this_actor, refuse_replicas
from enfilade.launch.on_ray.rows import INPUT_COLUMNS, output_columns, row_to_line
from enfilade.parallel.ray.compat import agree_in_dataset
from enfilade.parallel.ray.local_ray import connect_ray
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import CheckpointChanged, ConfigError, InvalidRequest
from enfilade.runtime.replicas.replicas import Replicas
from enfilade.runtime.results import Output
from enfilade.runtime.sampling.params import SamplingParams


class BatchGenerator:
    """Adds an answer to each row that has a `prompt` or `messages`. Each of Ray Data's actors gets an engine.

    `sampling_params` has fields of a batch file's line, and a row's column of that name replaces any of them. A row
    that cannot be answered gets an `error`. Several threads may call it at once.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        sampling_params: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        default_chat_template_kwargs: Mapping[str, Any] | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        **engine_options: Any,
    ) -> None:
        options = EngineOptions.from_keywords(model, **{"show_progress": False} | engine_options)
        refuse_replicas(options, "the size of the ActorPoolStrategy")
        if not isinstance(sampling_params, Mapping | None):
            raise ConfigError(f"sampling_params must be a dict, not {type(sampling_params).__name__}")
        self._defaults = dict(sampling_params or {})
        own = {name: value for name, value in self._defaults.items() if name not in CHAT_FIELDS}
        SamplingParams.from_mapping({"max_tokens": None} | own)  # A bad value is refused once, not on every row.
        chat = ChatSettings(chat_template, tool_call_parser, reasoning_parser, default_chat_template_kwargs)
        log_to_stderr()
        self._engine = _start_like_the_first_actor(options)
        self._prompter = Prompter(self._engine, {}, chat=False, settings=chat)

    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise ConfigError(f"batch_format must be numpy, the default, but the batch is a {type(batch).__name__}")
        if "prompt" not in batch and "messages" not in batch:
            raise ConfigError(f"the rows need a column prompt or messages, and have {', '.join(batch)}")
        if taken := [name for name in output_columns([]) if name in batch]:
            raise ConfigError(f"the answers would replace the rows' column {taken[0]}, so rename or drop it first")
        names = [name for name in INPUT_COLUMNS if name in batch]
        rows = [dict(zip(names, values, strict=True)) for values in zip(*(batch[name] for name in names), strict=True)]
        started = list(map(self._start, rows))
        results = [finish() for finish in started]
        if failure := self._engine.failure:  # It is no fault of the rows, so Ray Data must hear of it.
            raise failure.with_traceback(None)
        return {**batch, **output_columns(results)}

    def _start(self, row: Mapping[str, Any]) -> Callable[[], bytes]:
        """Submit a row. Returns what waits for its result, which is a line as in a batch file."""
        pieces: queue.SimpleQueue[Output] = queue.SimpleQueue()
        try:
            (request,), make_result = self._prompter.job(row_to_line(row, self._defaults), 0)
            self._engine.submit([request], pieces.put, bounded=False)
        except InvalidRequest as error:
            return partial(error_line, str(error))

        def finish() -> bytes:
            answers = _gather(pieces, request.params.n)
            error = next((answer.error for answer in answers if answer.error), None)
            return error_line(str(error)) if error else make_result(answers)

        return finish


def _start_like_the_first_actor(options: EngineOptions) -> Replicas:
    """Ray Data adds and restarts actors during a run, whose rows must all come from the same weights."""
    ray, pinned = connect_ray(), pin(options)
    checkpoints = ascii((options.model, options.revision, options.tokenizer, options.speculative_config))
    if agree_in_dataset(ray, checkpoints, pinned.fingerprint) != pinned.fingerprint:
        raise CheckpointChanged(f"{options.model}, its drafter or its tokenizer has changed since this dataset began")
    return start_pinned(pinned, for_this_actor(ray, pinned.options))


def _gather(pieces: queue.SimpleQueue[Output], unfinished: int) -> list[Output]:
    answers: dict[int, Output] = {}
    while unfinished:
        piece = pieces.get()
        if piece.index in answers:
            answers[piece.index].extend(piece)
        else:
            answers[piece.index] = piece
        unfinished -= piece.finish_reason is not None
    return [answers[index] for index in sorted(answers)]
