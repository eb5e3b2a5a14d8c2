"""The request rows on a rank's device, and how the driver's deltas reach them."""

import math
import struct
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from enfilade.kernels.layouts import AT_LIMIT, GENERATED, IN_PROMPT, IS_STOP, LIVE, Rows, Sampling
from enfilade.kernels.reference.sampling import UNMASKED
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.rank.staging import scatter, staged
from enfilade.runtime.steps import Admission, RowParams

_REALS = ("temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
_INTEGERS = ("top_k", "min_length", "forced", "single", "speculate")


class RowTable:
    """Row 0 is the spare. Only the last stage has `sampling` and `speculate`.

    The GPU idles while a lone request is admitted. So its fields are views of one buffer, which one scatter writes.
    """

    def __init__(self, config: EngineConfig, count: int, samples: bool, device: torch.device) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self._device, self._samples, count = device, samples, count + 1
        shapes: list[tuple[int, ...]] = [(7, count)]
        if samples:
            shapes += [(len(_REALS + _INTEGERS) + 1, count), (count, 2), *[(count, config.model.vocab_size)] * 2]
        sizes = [-(-math.prod(shape) // 4) * 4 for shape in shapes]  # Each starts on 16 bytes.
        self._words = zeros(sum(sizes))
        parts = [part[: math.prod(s)].view(s) for part, s in zip(self._words.split(sizes), shapes, strict=True)]

        self._progress, pages = parts[0], -(-config.max_model_len // config.options.block_size)
        tables = zeros(count, config.max_model_len), zeros(count, pages), zeros(count, max(config.max_drafts, 1))
        self.rows, self.floors = Rows(*tables, *self._progress[:-1]), self._progress[-1]
        self.rows.finish.fill_(AT_LIMIT)
        if samples:
            self._settings, self._seeds, marks, bias = parts[1:]
            fields = dict(zip((*_REALS, *_INTEGERS, "adjusted"), self._settings, strict=True))
            fields |= {name: fields[name].view(torch.float32) for name in _REALS}
            self.speculate = fields.pop("speculate")
            self.sampling = Sampling(marks, bias.view(torch.float32), self._seeds.view(torch.int64)[:, 0], **fields)

    @staticmethod
    def bytes_per_row(config: EngineConfig, samples: bool) -> int:
        table = RowTable(config, 0, samples, torch.device("meta"))
        return sum(tensor.nbytes for tensor in (*table.rows, table.floors, *(table.sampling if samples else ())))

    def admit(self, admissions: Sequence[Admission], *, floors: Sequence[tuple[int, int]] = ()) -> None:
        """Overwrite rows for their new owners."""
        words: dict[int, int] = {}
        floor_of = dict(floors)
        for row, generation, tokens, script, *_, params in admissions:
            known = [*tokens, *script]
            self.rows.tokens[row, : len(known)].copy_(staged(known, self._device), non_blocking=True)
            progress = len(tokens), params.limit, len(known), 0, LIVE, generation, floor_of.get(row, 0)
            words |= _column(self._progress, row, progress)
            if self._samples:
                self.sampling.marks[row].zero_()
                self.sampling.bias[row].zero_()
                words |= self._sampling_words(row, tokens, params)
        scatter(self._words, words)

    def freeze(self, row: int) -> None:
        """Make a row padding until its next admission. The last stage's commits say so, and no commit undoes it."""
        self.rows.finish[row].fill_(AT_LIMIT)
        if not self._samples:
            self.rows.generation[row].zero_()

    def add_pages(self, pages: Sequence[tuple[int, int, int]]) -> None:
        width = self.rows.page_table.shape[1]
        scatter(self.rows.page_table.view(-1), {row * width + place: page for row, place, page in pages})

    def _sampling_words(self, row: int, tokens: Sequence[int], params: RowParams) -> dict[int, int]:
        marks, bias, adjusted = Counter(dict.fromkeys(params.stop_ids, IS_STOP)), {}, _is_adjusted(params)
        if adjusted:
            marks.update(dict.fromkeys(tokens[: params.prompt_length], IN_PROMPT))
            marks.update({token: n * GENERATED for token, n in Counter(tokens[params.prompt_length :]).items()})
            bias = dict(zip(params.bias_ids, _bits(params.bias_values), strict=True))
        reals, integers = ([getattr(params, name) for name in names] for names in (_REALS, _INTEGERS))
        words = _column(self._settings, row, [*_bits(reals), *integers, adjusted | UNMASKED * (not params.masked)])
        words |= _line(self._seeds, row, dict(enumerate(struct.unpack("2i", struct.pack("q", params.seed)))))
        return words | _line(self.sampling.marks, row, marks) | _line(self.sampling.bias, row, bias)


def _column(table: Tensor, column: int, values: Sequence[int]) -> dict[int, int]:
    """Values for a view of the buffer, by their places in the buffer."""
    start, stride = int(table.storage_offset()) + column, table.stride(0)
    return {start + line * stride: value for line, value in enumerate(values)}


def _line(table: Tensor, line: int, values: dict[int, int]) -> dict[int, int]:
    start = int(table.storage_offset()) + line * table.stride(0)
    return {start + column: value for column, value in values.items()}


def _bits(reals: Sequence[float]) -> tuple[int, ...]:
    return struct.unpack(f"{len(reals)}i", struct.pack(f"{len(reals)}f", *reals))


def _is_adjusted(params: RowParams) -> bool:
    penalised = params.repetition_penalty != 1 or params.frequency_penalty != 0 or params.presence_penalty != 0
    return penalised or bool(params.bias_ids) or params.min_length > params.prompt_length
