"""The device of a command that runs one model after another in its own process."""

import gc

import torch


def release_memory(device: str) -> None:
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()


def device_name(device: str) -> str:
    if device != "cuda":
        return "CPU"
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "the cluster's GPUs"
