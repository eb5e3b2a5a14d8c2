"""The shapes that graphs have, and how a step is filled up to one with the spare row. Every rank pads alike."""

from enfilade.kernels.backends import VOLTA
from enfilade.kernels.layouts import SPARE_ROW
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.models import model_class
from enfilade.runtime.steps import CHUNKS_IN_GRAPH, PREFILL_SIZES, Chunk, Step

_SIZES = (1, 2, 4, 8, 16, 24, 32, *range(48, 257, 16), *range(288, 513, 32))
_ROUND_TOKENS = (32, 128, 256, 512, 1024)
"""The sizes of the rounds beside a prefill. They are few, since each multiplies the graphs."""
_MOST_TOKENS, _AT_WIDTH = 1536, 2560
"""At this hidden size, an H100 computes so many tokens in the time that its host needs to launch the layers."""
_UNSAMPLED = 2
MOST_SAMPLED_CHUNKS = CHUNKS_IN_GRAPH - _UNSAMPLED
"""A padded step can sample so many sequences more than there are rows."""


def graph_sizes(config: EngineConfig, rows: int, width: int) -> list[int]:
    """The batch sizes to capture, up to the largest microbatch that the scheduler can make."""
    if config.options.enforce_eager:
        return []
    pp = config.options.pipeline_parallel_size
    largest = min(-(-rows // pp), config.max_num_batched_tokens // width, _SIZES[-1])
    return [size for size in _SIZES if size < largest] + [largest]


def graph_tokens(config: EngineConfig) -> int:
    """The most in a graph with a prefill. Beyond that the device is slower than its host, and padding is a loss."""
    if config.device != "cuda" or config.options.enforce_eager:
        return 0
    _, hidden = model_class(config.model.architecture).depth_and_width(config.model)
    speed = config.options.tensor_parallel_size * (_AT_WIDTH / hidden) ** 2 / (6 if config.kernels == VOLTA else 1)
    return min(int(_MOST_TOKENS * min(speed, 1)), config.max_num_batched_tokens)


def sampled_chunks(tokens: int) -> int:
    """The smallest prefill has few chunks in all, so that attention splits a long context's keys."""
    return 2 if tokens == PREFILL_SIZES[0] else MOST_SAMPLED_CHUNKS


def fill_chunks(sampled: list[Chunk], others: list[Chunk], tokens: int) -> list[Chunk] | None:
    """The chunks of a graph for `tokens`, if these fit. No spare one is empty, and the last takes what is left."""
    gap, rest = sampled_chunks(tokens) - len(sampled), _UNSAMPLED - len(others)
    one = [Chunk(SPARE_ROW, 0, 1)]
    chunks = sampled + one * gap + others + one * rest
    left = tokens - sum(chunk.size for chunk in chunks)
    if min(gap, rest, left) < 0 or (left and not gap + rest):
        return None
    if left:
        chunks[-1 if rest else len(sampled) + gap - 1] = Chunk(SPARE_ROW, 0, 1 + left)
    return chunks


class PrefillPadding:
    def __init__(self, config: EngineConfig, rows: int) -> None:
        most, rounds = graph_tokens(config), {(0, 1)}
        for width in (length + 1 for length in config.draft_lengths):
            for largest in graph_sizes(config, rows, width)[-1:]:
                rounds |= {(min(-(-tokens // width), largest), width) for tokens in _ROUND_TOKENS}
        shapes = [(count, width, tokens) for count, width in sorted(rounds) for tokens in PREFILL_SIZES]
        self.shapes = [(count, width, tokens) for count, width, tokens in shapes if count * width + tokens <= most]
        """(rounds, their width, prefill tokens)"""

    def __call__(self, step: Step) -> Step | None:
        """A step with chunks in the smallest shape that holds it, if any does. No graph keeps a prompt's states."""
        if not step.chunks or step.prompt_logprobs:
            return None
        real = len(step.rounds)
        sampled, others = step.chunks[: step.num_sampled - real], step.chunks[step.num_sampled - real :]
        for count, width, tokens in self.shapes:
            if count >= real and width == step.width and (chunks := fill_chunks(sampled, others, tokens)):
                return _with_rounds(step._replace(chunks=chunks, num_sampled=real + sampled_chunks(tokens)), count)
        return None


def _with_rounds(step: Step, count: int) -> Step:
    """Spare rounds come before the chunks, whose numbers move up."""
    real, width, gap = len(step.rounds), step.width, count - len(step.rounds)
    return step._replace(
        rounds=step.rounds + [SPARE_ROW] * gap,
        num_sampled=step.num_sampled + gap,
        logprobs=[(i + gap * (i >= real), top) for i, top in step.logprobs],
        masks=[(mask, [slot + gap * width * (slot >= real * width) for slot in slots]) for mask, slots in step.masks],
    )
