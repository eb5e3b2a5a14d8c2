"""The request rows on a rank's device, and how the driver's deltas reach them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from enfilade.kernels.layouts import AT_LIMIT, GENERATED, IN_PROMPT, IS_STOP, LIVE, Rows, Sampling
from enfilade.kernels.reference.sampling import UNMASKED
from enfilade.runtime.config import EngineConfig
from enfilade.runtime.rank.staging import staged, upload
from enfilade.runtime.steps import Admission, RowParams

# Scalar fields are the lines of a few tables, so that one copy admits any number of rows.
_REALS = ("temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
_INTEGERS = ("top_k", "min_length", "forced", "single", "speculate")


class RowTable:
    """Row 0 is the spare. Only the last stage has `sampling` and `speculate`."""

    def __init__(self, config: EngineConfig, count: int, samples: bool, device: torch.device) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self._device, self._samples, count = device, samples, count + 1
        self._progress = zeros(7, count)
        pages = -(-config.max_model_len // config.options.block_size)
        tables = zeros(count, config.max_model_len), zeros(count, pages), zeros(count, max(config.max_drafts, 1))
        self.rows, self.floors = Rows(*tables, *self._progress[:-1]), self._progress[-1]
        self.rows.finish.fill_(AT_LIMIT)
        if samples:
            self._reals, self._integers = zeros(len(_REALS), count, dtype=torch.float32), zeros(len(_INTEGERS), count)
            fields = dict(zip(_REALS + _INTEGERS, [*self._reals, *self._integers], strict=True))
            self.speculate = fields.pop("speculate")
            self.sampling = Sampling(
                marks=zeros(count, config.model.vocab_size),
                bias=zeros(count, config.model.vocab_size, dtype=torch.float32),
                seed=zeros(count, dtype=torch.int64),
                adjusted=zeros(count),
                **fields,
            )

    @staticmethod
    def bytes_per_row(config: EngineConfig, samples: bool) -> int:
        table = RowTable(config, 0, samples, torch.device("meta"))
        return sum(tensor.nbytes for tensor in (*table.rows, table.floors, *(table.sampling if samples else ())))

    def admit(self, admissions: Sequence[Admission], *, floors: Sequence[tuple[int, int]] = ()) -> None:
        """Overwrite rows for their new owners."""
        row_ids = upload([admission.row for admission in admissions], self._device, np.int64)
        progress, floor_of = [], dict(floors)
        for row, generation, tokens, script, *_, params in admissions:
            known = [*tokens, *script]
            self.rows.tokens[row, : len(known)].copy_(staged(known, self._device), non_blocking=True)
            progress.append((len(tokens), params.limit, len(known), 0, LIVE, generation, floor_of.get(row, 0)))
        self._progress[:, row_ids] = upload(progress, self._device).T
        if self._samples:
            self._admit_sampling(admissions, row_ids)

    def freeze(self, row: int) -> None:
        """Make a row padding until its next admission. The last stage's commits say so, and no commit undoes it."""
        self.rows.finish[row].fill_(AT_LIMIT)
        if not self._samples:
            self.rows.generation[row].zero_()

    def add_pages(self, pages: Sequence[tuple[int, int, int]]) -> None:
        width = self.rows.page_table.shape[1]
        self._put(self.rows.page_table, {row * width + place: page for row, place, page in pages}, np.int32)

    def _admit_sampling(self, admissions: Sequence[Admission], row_ids: torch.Tensor) -> None:
        sampling, device, all_params = self.sampling, self._device, [admission.params for admission in admissions]
        for table, names, dtype in ((self._reals, _REALS, np.float32), (self._integers, _INTEGERS, np.int32)):
            table[:, row_ids] = upload([[getattr(p, name) for p in all_params] for name in names], device, dtype)
        sampling.seed[row_ids] = upload([params.seed for params in all_params], device, np.int64)
        sampling.adjusted[row_ids] = upload([_is_adjusted(p) | UNMASKED * (not p.masked) for p in all_params], device)
        marks: Counter[int] = Counter()
        bias: dict[int, float] = {}
        for row, _, tokens, *_, params in admissions:
            base = row * sampling.marks.shape[1]
            marks.update({base + token: IS_STOP for token in params.stop_ids})
            if _is_adjusted(params):
                marks.update({base + token: IN_PROMPT for token in set(tokens[: params.prompt_length])})
                marks.update({base + t: n * GENERATED for t, n in Counter(tokens[params.prompt_length :]).items()})
                bias.update(zip((base + token for token in params.bias_ids), params.bias_values, strict=True))
        self._put(sampling.marks.index_fill_(0, row_ids, 0), marks, np.int32)
        self._put(sampling.bias.index_fill_(0, row_ids, 0), bias, np.float32)

    def _put(self, table: torch.Tensor, values: dict[int, int] | dict[int, float], dtype: type) -> None:
        if values:
            places = upload(list(values), self._device, np.int64)
            table.view(-1).index_copy_(0, places, upload(list(values.values()), self._device, dtype))


def _is_adjusted(params: RowParams) -> bool:
    penalised = params.repetition_penalty != 1 or params.frequency_penalty != 0 or params.presence_penalty != 0
    return penalised or bool(params.bias_ids) or params.min_length > params.prompt_length
