"""Flags and variables of vLLM and SGLang that Enfilade does not have, with what to use in their place."""

import logging
import os
from collections.abc import Collection

from enfilade.runtime.errors import ConfigError
from enfilade.runtime.validation import did_you_mean

# Each piece of advice, and the flags that get it. `use --flag` is said only by commands that have that flag.
_ADVICE = {
    "use --model, or give the model first": "--model-path",
    "use --tokenizer": "--tokenizer-path",
    "use --max-model-len": "--context-length",
    "use --dp": "--dp-size",
    "use --tp": "--tp-size",
    "use --pp": "--pp-size",
    "use --ep": "--ep-size",
    "use --enable-expert-parallel": "--enable-ep-moe",
    "use --gpu-memory-utilization, which covers activations too": "--mem-fraction-static",
    "use --kv-cache-memory-bytes, or --num-gpu-blocks-override in pages": "--max-total-tokens",
    "use --block-size": "--page-size",
    "use --max-num-seqs": "--max-running-requests --cuda-graph-max-bs",
    "use --max-num-batched-tokens": "--chunked-prefill-size --max-prefill-tokens",
    "use --max-num-batched-tokens to size the chunks; prefill is always chunked": "--no-enable-chunked-prefill",
    "use --no-enable-prefix-caching": "--disable-radix-cache",
    "use --enforce-eager": "--disable-cuda-graph",
    "use --enforce-eager to turn CUDA graphs off; there is nothing else to set": "--enable-torch-compile",
    "use --drain-timeout": "--shutdown-timeout",
    "use --max-queued-requests": "--max-num-queued-reqs",
    "use --seed": "--random-seed",
    "use --step-timeout": "--watchdog-timeout",
    "use --spec-method": "--speculative-algorithm",
    "use --spec-model": "--speculative-draft-model-path --speculative-draft-model --speculative-model",
    "use --spec-tokens": "--num-speculative-tokens --speculative-num-steps",
    "use --spec-tokens with one less, since it leaves out the anchor": (
        "--speculative-num-draft-tokens --speculative-dflash-block-size"
    ),
    "use --grpc": "--grpc-mode",
    "use --log-level": "--log-level-http",
    "use --ray-address, or `launch cluster up`; one command starts the ranks on every node": (
        "--nnodes --node-rank --dist-init-addr --master-addr --master-port --headless"
    ),
    "use --backend openai-chat for chats, and --base-url for any prefix": "--endpoint",
    "use --json FILE": "--save-result --result-filename --result-dir --output-file",
    "use --dp alone: one command starts the replicas on every node, behind one port": (
        "--data-parallel-size-local -dpl --data-parallel-start-rank -dpr --data-parallel-address -dpa "
        "--data-parallel-rpc-port -dpp"
    ),
    "for a balancer of your own, start separate servers with no data-parallel flags": (
        "--data-parallel-rank -dpn --data-parallel-external-lb -dpe --data-parallel-hybrid-lb -dph "
        "--data-parallel-multi-port-external-lb -dpm"
    ),
    "use --tp and --ep for one model over all the GPUs": "--enable-dp-attention --attn-dp-size --enable-elastic-ep",
    "leave it out: requests are routed by cached prefix and load": "--load-balance-method",
    "leave it out: drafts are a chain, not a tree": "--speculative-eagle-topk",
    "leave it out: /metrics is always served": "--enable-metrics",
    "leave it out: usage always has the cached tokens": "--enable-cache-report",
    "leave it out: the kernels are chosen for the GPU": "--sampling-backend",
    "leave it out: structured output always uses llguidance": "--grammar-backend",
    "leave it out: messages take the form that the template reads": "--chat-template-content-format",
    "merge the adapter into the checkpoint": "--enable-lora --lora-modules --lora-paths --max-loras --max-lora-rank",
    "use --hf-overrides": "--rope-scaling --rope-theta --json-model-override-args",
    "nothing is moved to the CPU; use more GPUs with --tp or --pp": "--cpu-offload-gb --offload-backend",
    "the KV cache stays on this server's GPUs": "--kv-transfer-config --kv-offloading-size --kv-offloading-backend",
    "set HF_HUB_CACHE": "--download-dir",
    "set HF_TOKEN": "--hf-token",
    "set CUDA_VISIBLE_DEVICES": "--base-gpu-id --device-ids",
}
INSTEAD = {flag: advice for advice, flags in _ADVICE.items() for flag in flags.split()}
_USED = "VLLM_API_KEY", "VLLM_BATCH_INVARIANT", "VLLM_PP_LAYER_PARTITION"
_VARIABLES = {
    "VLLM_HOST_IP": "a node's address is its Ray's: give it as `address` to `launch cluster up`",
}
_log = logging.getLogger("enfilade")


def refusal(flag: str, own: Collection[str]) -> ConfigError:
    """The error for a flag that is not among a command's `own`."""
    advice = INSTEAD.get(flag.partition(".")[0], "")
    if advice.startswith("use --") and advice.split()[1].rstrip(",") not in own:
        advice = ""
    advice = advice or did_you_mean(flag, own, likeness=0.85)
    return ConfigError(f"{flag[:100]} is not supported" + (f"; {advice}" if advice else ""))


def warn_of_variables() -> None:
    """Name the variables that have no effect. They are not errors, since they may be set for another server."""
    names = {name for name, value in os.environ.items() if name.startswith(("VLLM_", "SGLANG_")) and value}
    for name in sorted(names & _VARIABLES.keys()):
        _log.warning("%s is not supported; %s", name, _VARIABLES[name])
    if others := sorted(names - {*_USED, *_VARIABLES}):
        _log.info("These variables have no effect here: %s", ", ".join(others))
