"""Starts either engine for a matchup, and times its `LLM.generate`. Each is imported only in its own process."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from enfilade.launch.tools.bench.suite.versus.matchups import Matchup

VLLM_ENVIRONMENT = {
    # No usage report, no hub, and no look-up or download of kernels from NVIDIA.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_CUBINS_REPOSITORY": "",
    "FLASHINFER_NO_DOWNLOAD": "1",
    # Its processes meet on loopback.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # No line uses top-k or top-p, and without this vLLM starts only where FlashInfer is installed.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
RENDEZVOUS_VARIABLE = "ENFILADE_VLLM_RENDEZVOUS"
"""It names a file that does not exist yet, through which vLLM's process group meets."""


class Started(NamedTuple):
    llm: Any
    sampling_params: Callable[..., Any]
    temperature: float

    def generate(self, prompts: list[list[int]], answer_lengths: list[int]) -> float:
        settings = {"temperature": self.temperature, "ignore_eos": True, "detokenize": False}
        params = [self.sampling_params(max_tokens=length, **settings) for length in answer_lengths]
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        start = time.perf_counter()
        results = self.llm.generate(requests, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        if [len(result.outputs[0].token_ids) for result in results] != answer_lengths:
            raise ValueError("the answers do not have the lengths that were asked for")
        return seconds


def start_enfilade(matchup: Matchup) -> Started:
    from enfilade.runtime.llm import LLM
    from enfilade.runtime.sampling.params import SamplingParams

    options: dict[str, Any] = matchup.options | {"show_progress": False, "ray_address": "local"}
    if matchup.dflash:
        drafter = {"model": str(matchup.dflash), "num_speculative_tokens": matchup.drafts}
        options |= {"speculative_config": drafter, "force_single_token_verify": True}
    return Started(LLM(matchup.folder, **options), SamplingParams, matchup.temperature)


def start_vllm(matchup: Matchup) -> Started:
    """The process must have begun with `VLLM_ENVIRONMENT` and `RENDEZVOUS_VARIABLE`."""
    from vllm import LLM, SamplingParams

    options = matchup.options | matchup.vllm_options
    if matchup.dflash:
        options["speculative_config"] = {
            "method": "dflash",
            "model": str(matchup.dflash),
            "num_speculative_tokens": matchup.drafts,
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_length": 1.0,
        }
    options["distributed_executor_backend"] = f"{__package__}.vllm_executor.FileRendezvousExecutor"
    extension = f"{__name__}.{RandomWeights.__name__}"
    llm = LLM(str(matchup.folder), skip_tokenizer_init=True, worker_extension_cls=extension, **options)
    llm.collective_rpc(RandomWeights.draw_like_enfilade.__name__)
    return Started(llm, SamplingParams, matchup.temperature)


class RandomWeights:
    """vLLM mixes this into its worker, so that the method can be called by name and nothing is pickled."""

    def draw_like_enfilade(self: Any) -> None:
        """vLLM's dummy weights are almost zero. With those a GPU draws less power, and all tokens share experts."""
        for name, parameter in self.get_model().named_parameters():
            if parameter.ndim > 1:
                parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
            elif "norm" in name:
                parameter.data.fill_(1)
