"""The Projector dashboard, which reads plain files that a config file lists."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
from google.protobuf import text_format

from fastev._proto.plugins_pb2 import ProjectorConfig
from fastev.arrays import Array

CONFIG = "projector_config.pbtxt"

_ONE_LINE = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})
_BLANK = re.compile(r"[\s\ufeff]*")


def vectors_tsv(vectors: Array) -> bytes:
    """The projector reads float32, and nine digits give each one back exactly."""
    line = b"\t".join([b"%.9g"] * vectors.shape[1]) + b"\n"
    with np.errstate(over="ignore"):
        return b"".join([line % tuple(row.astype(np.float32).tolist()) for row in vectors])


def metadata_tsv(rows: Sequence[Sequence[str]]) -> bytes:
    """A line for each row. The projector skips blank lines, which would shift all later labels."""
    lines = ("\t".join([cell.translate(_ONE_LINE) for cell in row]) for row in rows)
    return "".join([f'""{x}\n' if _BLANK.fullmatch(x) else f"{x}\n" for x in lines]).encode()


def tensor_name(tag: str, step: int) -> str:
    """The projector puts this in a URL unquoted, so what a URL would misread is made full-width."""
    text = re.sub(r"[&#+]|%(?=[0-9a-fA-F]{2})", lambda found: chr(ord(found[0]) + 0xFEE0), tag)
    return f"{text.translate(_ONE_LINE)}:{step:05}"


def config_text(embedding: ProjectorConfig.Embedding) -> bytes:
    return _text(ProjectorConfig(embeddings=[embedding]))


def merged_config(current: bytes, added: bytes) -> bytes:
    """`current` with the entries of `added`, which replace those for the same name or file."""
    config, new = (text_format.Parse(text, ProjectorConfig()) for text in (current, added))
    for entry in new.embeddings:
        for index in reversed(range(len(config.embeddings))):
            old = config.embeddings[index]
            if old.tensor_name == entry.tensor_name or old.tensor_path == entry.tensor_path:
                del config.embeddings[index]
        config.embeddings.append(entry)
    return _text(config)


def _text(config: ProjectorConfig) -> bytes:
    return text_format.MessageToString(config, as_utf8=False).encode()
