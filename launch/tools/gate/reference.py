"""Records a golden with transformers."""

import math
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import torch

from enfilade.launch.output import progress
from enfilade.launch.tools.device import device_name, release_memory
from enfilade.launch.tools.gate.fingerprint import fingerprint
from enfilade.launch.tools.gate.golden import Case, Golden, seeded_cases
from enfilade.launch.tools.gate.judge import ASKED, STORED, Top, distance
from enfilade.launch.tools.transformers_model import has_room, load_transformers
from enfilade.parallel.executor.group import describe
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.formats.choice import Quantization

HALF_TYPES = ("bfloat16", "float16")


def record_golden(config: EngineConfig, half_types: Sequence[str]) -> Golden:
    """Run the reference in float32 if it fits, and then in each of `half_types` to measure its own error."""
    cases = seeded_cases(config.model.vocab_size)
    dtype = "float32"
    if not has_room(config, dtype, config.device) and not has_room(config, dtype, "cpu"):
        dtype = config.dtype if config.dtype in HALF_TYPES else "bfloat16"
    tops, device = _score(config, dtype, cases, STORED)
    flat = [top for own in tops for top in own]
    if not all(math.isfinite(value) for top in flat for value in top.values()):
        raise ConfigError(f"transformers' logits are not finite in {dtype}, so there is nothing to compare with")
    own_errors = {}
    for half in half_types if dtype == "float32" else ():
        try:
            figures = distance(flat, [top for own in _score(config, half, cases, ASKED)[0] for top in own]).figures
        except ConfigError as error:  # transformers cannot run DeepSeek-V4 in float16.
            progress(config.options.show_progress, f"The limits for {half} will be the fixed ones: {error}")
            continue
        if all(map(math.isfinite, figures)):
            own_errors[half] = figures
    source = {"device": device_name(device), "torch": str(torch.__version__), "transformers": version("transformers")}
    cases = [case._replace(tops=own) for case, own in zip(cases, tops, strict=True)]
    identity = fingerprint(config.model.folder, Quantization.of_target(config).to_fp8, config.options.hf_overrides)
    return Golden(identity, dtype, own_errors, source, cases)


def _score(config: EngineConfig, dtype: str, cases: Sequence[Case], count: int) -> tuple[list[list[Top]], str]:
    """Each case's top logprobs, and the device that gave them. The model is gone when this returns."""
    device = config.device if has_room(config, dtype, config.device) else "cpu"
    progress(config.options.show_progress, f"Running transformers in {dtype} on {device_name(device)}")
    torch.set_float32_matmul_precision("highest")
    # Fused attention may use TF32 inside. In 16 bits the default stands, since that is the error that users get.
    settings = {"attn_implementation": "eager"} if dtype == "float32" else {}
    try:
        model = load_transformers(config, dtype, device, **settings)
        tops = [_tops(model, case, min(count, config.model.vocab_size), device) for case in cases]
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"transformers {describe(error)}") from error
    del model
    release_memory(device)
    return tops, device


@torch.no_grad()
def _tops(model: Any, case: Case, count: int, device: str) -> list[Top]:
    ids = torch.tensor([case.prompt + case.forced[:-1]], device=device)
    logits = model(input_ids=ids, use_cache=False, logits_to_keep=len(case.forced)).logits[0]
    best = logits.float().log_softmax(-1).topk(count)
    return [dict(zip(*row, strict=True)) for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)]
