"""The direction of includes between the folders of docs/architecture.md."""

import pathlib
import re

SOURCE = pathlib.Path(__file__).parents[1] / "src"
LAYERS = [
    "fanfold",
    "common",
    "protocol",
    "internode/stages",
    "backend",
    "memory",
    "internode/sendrecv",
    "host",
]


def layer_of(path):
    (index,) = (i for i, folder in enumerate(LAYERS) if path.startswith(f"{folder}/"))
    return index


def test_a_folder_includes_only_those_before_it():
    includes = [
        (file.relative_to(SOURCE).as_posix(), included)
        for file in SOURCE.rglob("*.*")
        for included in re.findall(r'^#include "(.+)"', file.read_text(), re.M)
    ]
    assert includes
    assert [pair for pair in includes if layer_of(pair[1]) > layer_of(pair[0])] == []
