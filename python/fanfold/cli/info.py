"""Print versions, back ends, devices, and which GPUs can share a domain."""

import argparse
import os
import platform

import torch

import fanfold
from fanfold import _core


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def versions() -> str:
    return (
        f"fanfold {fanfold.__version__}, PyTorch {torch.__version__} (CUDA {torch.version.cuda}), "
        f"Python {platform.python_version()}, {platform.platform()}"
    )


def _describe_gpus() -> None:
    gpus = range(torch.cuda.device_count())
    if not gpus:
        print("GPUs: PyTorch sees none")
        return
    print(f"NCCL: {'.'.join(map(str, torch.cuda.nccl.version()))}")
    for gpu in gpus:
        found = torch.cuda.get_device_properties(gpu)
        print(
            f"GPU {gpu}: {found.name}, sm_{found.major}{found.minor}, "
            f"{found.multi_processor_count} SMs, {found.total_memory / 2**30:.0f} GiB"
        )
        if _core.BUILT_WITH_CUDA:
            peers = [str(peer) for peer in gpus if peer != gpu and _core.can_share(gpu, peer)]
            print(f"  peer access with native atomics: {', '.join(peers) or 'no other GPU'}")


def main(options: argparse.Namespace) -> bool:
    print(versions())
    print(f"CPU back end: {len(os.sched_getaffinity(0))} threads of {platform.machine()}")
    built = f"built for {_core.CUDA_ARCHITECTURES}" if _core.BUILT_WITH_CUDA else "not built"
    print(f"CUDA back end: {built}")
    _describe_gpus()
    return True
