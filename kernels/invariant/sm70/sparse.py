"""DeepSeek-V4's attention in fixed splits, and its indexer on tensor cores even for one token."""

from functools import partial

import torch

from enfilade.kernels.invariant.triton.sparse import attend_sparse_with
from enfilade.kernels.sm70.indexer import score_entries
from enfilade.kernels.sm70.sparse import attend_in_splits
from enfilade.kernels.triton.indexer import indexer_topk_with

attend_sparse = partial(attend_sparse_with, attend_in_splits)
indexer_topk = partial(indexer_topk_with, partial(score_entries, tensor_cores=True), torch.float16)
