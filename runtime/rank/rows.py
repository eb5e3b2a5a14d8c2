"""The request rows on a rank's device, and how the driver's changes reach them."""

import math
import struct
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from enfilade.kernels.layouts import (
    AT_LIMIT,
    GENERATED,
    IN_PROMPT,
    IS_STOP,
    LIVE,
    MAX_SHARDED_TOP_K,
    Distributions,
    Rows,
    Sampling,
)
from enfilade.kernels.reference.sampling import ADJUSTED, UNMASKED, UNSEEDED
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.rank.staging import scatter, staged
from enfilade.runtime.steps import Admission, BundleEntry, PageTableEntry, RowParams

_REALS = ("temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
_INTEGERS = ("top_k", "min_length", "forced", "single", "speculate")
_SETTINGS = (*_REALS, *_INTEGERS, "adjusted")
_PROGRESS_FIELDS = 7
"""The six fields of `Rows` that hold one number for each row, and the first valid position."""


class RowTable:
    """Row 0 is the spare. Only the last stage has `sampling` and `speculate`.

    The GPU idles while a lone request is admitted. So its fields are views of one buffer, which one scatter writes.
    """

    def __init__(
        self, config: EngineConfig, count: int, samples: bool, device: torch.device, sliding_groups: int = 0
    ) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self._device = device
        self._samples = samples
        self.wide_top_k: set[int] = set()
        """The rows whose top-k is too large for shards to sample without a gather."""
        count += 1  # The spare row.
        vocab_size = config.model.vocab_size
        shapes: list[tuple[int, ...]] = [(_PROGRESS_FIELDS, count)]
        if samples:
            # The settings, the seeds, the marks and the bias.
            shapes += [(len(_SETTINGS), count), (count, 2), (count, vocab_size), (count, vocab_size)]
        sizes = [-(-math.prod(shape) // 4) * 4 for shape in shapes]  # Each starts on 16 bytes.
        self._words = zeros(sum(sizes))
        views = [
            words[: math.prod(shape)].view(shape) for words, shape in zip(self._words.split(sizes), shapes, strict=True)
        ]

        self._progress = views[0]
        tokens = zeros(count, config.max_model_len)
        self.page_tables = zeros(1 + sliding_groups, count, -(-config.max_model_len // config.options.block_size))
        """One for each KV cache group. The first is the full group's."""
        drafts = zeros(count, max(config.max_drafts, 1))
        self.rows = Rows(tokens, self.page_tables[0], drafts, *self._progress[:-1])
        self.first_valid_positions = self._progress[-1]
        self.rows.finish.fill_(AT_LIMIT)
        if samples:
            self._settings, self._seeds, marks, bias = views[1:]
            fields = dict(zip(_SETTINGS, self._settings, strict=True))
            fields |= {name: fields[name].view(torch.float32) for name in _REALS}
            self.speculate = fields.pop("speculate")
            self.sampling = Sampling(marks, bias.view(torch.float32), self._seeds.view(torch.int64)[:, 0], **fields)
        if samples and config.uses_ratio_test:
            scores = torch.zeros(count, config.max_drafts, vocab_size, device=device)
            cut = scores.new_zeros(count, config.max_drafts)
            drafted = Distributions(scores, cut, log_mass=torch.full_like(cut, torch.inf))  # None is drawn yet.
            self.sampling = self.sampling._replace(drafted=drafted)

    @staticmethod
    def bytes_per_row(config: EngineConfig, samples: bool) -> int:
        table = RowTable(config, 0, samples, torch.device("meta"))
        tensors = [*table.rows, table.first_valid_positions]
        if samples:
            tensors += [*table.sampling[:-1], *(table.sampling.drafted or ())]
        return sum(tensor.nbytes for tensor in tensors)

    def admit(self, admissions: Sequence[Admission], first_valid_positions: Sequence[tuple[int, int]] = ()) -> None:
        """Overwrite rows for their new owners."""
        words: dict[int, int] = {}
        first_valid = dict(first_valid_positions)
        for row, generation, tokens, script, *_, params in admissions:
            known = [*tokens, *script]
            self.rows.tokens[row, : len(known)].copy_(staged(known, self._device), non_blocking=True)
            # In the order of the fields of `Rows`.
            progress = len(tokens), params.limit, len(known), 0, LIVE, generation, first_valid.get(row, 0)
            words |= _column_words(self._progress, row, progress)
            if self._samples:
                self.sampling.marks[row].zero_()
                self.sampling.bias[row].zero_()
                words |= self._sampling_words(row, tokens, params)
                self.wide_top_k.discard(row)
                if params.temperature > 0 and MAX_SHARDED_TOP_K < params.top_k < self.sampling.marks.shape[1]:
                    self.wide_top_k.add(row)
        scatter(self._words, words)

    def freeze(self, row: int) -> None:
        """Make a row padding until its next admission. The last stage's commits say so, and no commit undoes it."""
        self.rows.finish[row].fill_(AT_LIMIT)
        if not self._samples:
            self.rows.generation[row].zero_()

    def add_pages(self, pages: Sequence[PageTableEntry], bundles: Sequence[BundleEntry] = ()) -> None:
        table_size, width, _ = self.page_tables.stride()
        entries = {row * width + index: page for row, index, page in pages}
        for row, index, bundle in bundles:
            for group, page in enumerate(bundle, 1):
                entries[group * table_size + row * width + index] = page
        scatter(self.page_tables.view(-1), entries)

    def _sampling_words(self, row: int, tokens: Sequence[int], params: RowParams) -> dict[int, int]:
        marks = Counter(dict.fromkeys(params.stop_ids, IS_STOP))
        bias = {}
        adjusted = _is_adjusted(params)
        if adjusted:
            generated = Counter(tokens[params.prompt_length :])
            marks.update(dict.fromkeys(tokens[: params.prompt_length], IN_PROMPT))
            marks.update({token: count * GENERATED for token, count in generated.items()})
            bias = dict(zip(params.bias_ids, _float_bits(params.bias_values), strict=True))
        flags = ADJUSTED * adjusted | UNSEEDED * params.unseeded
        if not (params.masked or params.restricted):
            flags |= UNMASKED
        reals = _float_bits([getattr(params, name) for name in _REALS])
        integers = [getattr(params, name) for name in _INTEGERS]
        seed_halves = struct.unpack("2i", struct.pack("q", params.seed))

        words = _column_words(self._settings, row, [*reals, *integers, flags])
        words |= _row_words(self._seeds, row, dict(enumerate(seed_halves)))
        words |= _row_words(self.sampling.marks, row, marks)
        words |= _row_words(self.sampling.bias, row, bias)
        return words


def _column_words(view: Tensor, column: int, values: Sequence[int]) -> dict[int, int]:
    """The values of one column of a view, by their indices in the buffer beneath it."""
    start = int(view.storage_offset()) + column
    stride = view.stride(0)
    return {start + row * stride: value for row, value in enumerate(values)}


def _row_words(view: Tensor, row: int, values: dict[int, int]) -> dict[int, int]:
    """The same for some columns of one row."""
    start = int(view.storage_offset()) + row * view.stride(0)
    return {start + column: value for column, value in values.items()}


def _float_bits(reals: Sequence[float]) -> tuple[int, ...]:
    """Each float32 as the int32 with the same bits."""
    return struct.unpack(f"{len(reals)}i", struct.pack(f"{len(reals)}f", *reals))


def _is_adjusted(params: RowParams) -> bool:
    """Whether the sampler must change the row's logits, for penalties, a bias or `min_tokens`."""
    penalised = params.repetition_penalty != 1 or params.frequency_penalty != 0 or params.presence_penalty != 0
    return penalised or bool(params.bias_ids) or params.min_length > params.prompt_length
