"""The bookkeeping of a round: lay out its tokens, verify, commit and draft."""

import torch
from torch import Tensor

from enfilade.kernels.layouts import (
    AT_LIMIT,
    GENERATED,
    HEADER,
    IS_STOP,
    LIVE,
    NOT_FINITE,
    SPARE_PAGE,
    STOPPED,
    Batch,
    Plan,
    Rows,
    Sampling,
    commit_width,
)


def prepare(rows: Rows, plan: Plan, page_size: int) -> Batch:
    first, counts, depth = plan.rows.new_zeros(3, len(plan.rows))
    ids, positions = plan.rows.new_zeros(2, plan.num_tokens)
    slots = ids.new_full((*rows.page_table.shape[:-2], plan.num_tokens), SPARE_PAGE * page_size)
    offsets = plan.offsets.tolist()
    for i, row in enumerate(plan.rows.tolist()):
        if rows.finish[row] != LIVE:
            continue
        if i < plan.num_rounds:
            start = int(rows.length[row]) - 1
            drafts = min(int(rows.num_drafts[row]), plan.width - 1, int(rows.limit[row] - rows.length[row]) - 1)
            tokens = torch.cat([rows.tokens[row, start : start + 1], rows.drafts[row, :drafts]])
            depth[i] = len(tokens)
        else:
            start = int(plan.starts[i])
            tokens = rows.tokens[row, start : start + offsets[i + 1] - offsets[i]]
            depth[i] = i < plan.num_sampled
        first[i] = start
        counts[i] = len(tokens)
        span = slice(offsets[i], offsets[i] + len(tokens))
        where = torch.arange(start, start + len(tokens), device=ids.device)
        ids[span], positions[span] = tokens, where
        slots[..., span] = rows.page_table[..., row, where // page_size] * page_size + where % page_size
    return Batch(plan, rows.page_table, first, counts, depth, ids, positions, slots)


def verify(picks: Tensor, rows: Rows, sampling: Sampling, batch: Batch) -> Tensor:
    commit = picks.new_zeros(len(picks), commit_width(rows.drafts.shape[1]))
    for i, row in enumerate(batch.plan.rows[: len(picks)].tolist()):
        length = int(rows.length[row])
        finish = int(rows.finish[row])
        depth = int(batch.depth[i])
        tokens: list[int] = []
        for j, token in enumerate(picks[i, :depth].tolist()):
            if token < 0:
                finish = NOT_FINITE
                break
            if sampling.forced[row] and length < rows.script_end[row]:
                token = int(rows.tokens[row, length])
            tokens.append(token)
            length += 1
            sampling.marks[row, token] += GENERATED
            if sampling.marks[row, token] & IS_STOP:
                finish = STOPPED
            elif length >= rows.limit[row]:
                finish = AT_LIMIT
            if finish != LIVE or j == depth - 1 or sampling.single[row] or token != rows.drafts[row, j]:
                break
        record = [row, int(rows.generation[row]), length, finish, len(tokens), max(depth - 1, 0), 0, *tokens]
        commit[i, : len(record)] = torch.tensor(record)
    return commit


def apply_commit(rows: Rows, commit: Tensor) -> None:
    max_drafts = rows.drafts.shape[1]
    for record in commit:
        row, generation, length, finish, count, _, num_drafts = record[:HEADER].tolist()
        if generation == rows.generation[row]:
            rows.tokens[row, length - count : length] = record[HEADER : HEADER + count]
            rows.drafts[row] = record[-max_drafts:]
            rows.length[row] = length
            rows.finish[row] = finish
            rows.num_drafts[row] = num_drafts


def ngram_draft(rows: Rows, row_ids: Tensor, shortest: int, longest: int) -> tuple[Tensor, Tensor]:
    max_drafts = rows.drafts.shape[1]
    drafts = row_ids.new_zeros(len(row_ids), max_drafts)
    counts = row_ids.new_zeros(len(row_ids))
    for i, row in enumerate(row_ids.tolist()):
        if rows.finish[row] != LIVE:
            continue
        tokens = rows.tokens[row, : rows.length[row]]
        for n in range(min(longest, len(tokens) - 1), shortest - 1, -1):
            matches = (tokens[:-1].unfold(0, n, 1) == tokens[-n:]).all(1).nonzero()
            if len(matches):
                following = tokens[int(matches[-1]) + n :]
                drafts[i] = following[torch.arange(max_drafts, device=tokens.device) % len(following)]
                counts[i] = max_drafts
                break
    return drafts, counts
