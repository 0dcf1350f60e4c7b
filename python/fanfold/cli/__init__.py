"""The `fanfold` command."""

import argparse
import os
import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist

import fanfold
from fanfold.cli import bench, demo, info, selftest

_COMMANDS = {"info": info, "demo": demo, "bench": bench, "selftest": selftest}


def main(arguments: Sequence[str] | None = None) -> int:
    # Ranks that share a GPU need a hardware queue each. CUDA reads this when it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    parser = argparse.ArgumentParser(prog="fanfold", description=fanfold.__doc__)
    parser.add_argument("--version", action="version", version=f"fanfold {fanfold.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        succeeded: bool = _COMMANDS[options.command].main(options)
    except (fanfold.Error, ValueError, OSError, torch.OutOfMemoryError, dist.DistError) as error:
        print(f"fanfold: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0 if succeeded else 1
