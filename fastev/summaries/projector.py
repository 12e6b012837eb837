"""The Projector dashboard, which reads plain files that a config file lists."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np
from google.protobuf import text_format

from fastev._proto.plugins_pb2 import ProjectorConfig
from fastev.inputs.arrays import Array

CONFIG = "projector_config.pbtxt"

_ONE_LINE = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})
_PIECE = 1 << 14  # Values.
_CONFIGS_KEPT = 8
_BLANK = re.compile(r"[\s\ufeff]*")


class VectorsTsv:
    """A line for each row, in pieces. The text is three times the size of the float32 values.

    The projector reads float32, and nine digits give each one back exactly.
    """

    def __init__(self, vectors: Array) -> None:
        self._vectors = vectors

    def __len__(self) -> int:
        """The bytes of memory that it holds once it has its own copy."""
        return 4 * self._vectors.size

    def copy_vectors(self) -> None:
        """From now on the given array may change. A reader may be under way."""
        self._vectors = _float32(self._vectors)

    def is_finite(self) -> bool:
        return bool(np.isfinite(_float32([self._vectors.min(), self._vectors.max()])).all())

    def __iter__(self) -> Iterator[bytes]:
        count, width = self._vectors.shape
        rows = max(_PIECE // width, 1)
        for top, left in itertools.product(range(0, count, rows), range(0, width, _PIECE)):
            block = _float32(self._vectors[top : top + rows, left : left + _PIECE])
            line = b"\t".join([b"%.9g"] * block.shape[1])
            line += b"\n" if left + _PIECE >= width else b"\t"
            yield (line * len(block)) % tuple(block.ravel().tolist())


def _float32(values: Array | list[float]) -> Array:
    with np.errstate(over="ignore"):
        return np.array(values, np.float32)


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


class _Config:
    """A config as the text of each entry, since parsing it all for each new one is quadratic."""

    def __init__(self, text: bytes) -> None:
        config = text_format.Parse(text, ProjectorConfig())
        self._entries: dict[int, bytes] = {}
        self._numbers = itertools.count()
        self._having: dict[tuple[str, str], list[int]] = {}  # By name and by file.
        for entry in config.embeddings:
            self._append(entry)
        del config.embeddings[:]
        self._settings = _text(config)

    def add(self, text: bytes) -> None:
        for entry in text_format.Parse(text, ProjectorConfig()).embeddings:
            for key in _keys(entry):
                for number in self._having.pop(key, ()):
                    self._entries.pop(number, None)
            self._append(entry)

    def text(self) -> bytes:
        return b"".join([self._settings, *self._entries.values()])

    def _append(self, entry: ProjectorConfig.Embedding) -> None:
        self._entries[number := next(self._numbers)] = config_text(entry)
        for key in _keys(entry):
            self._having.setdefault(key, []).append(number)


def _keys(entry: ProjectorConfig.Embedding) -> list[tuple[str, str]]:
    return [("name", entry.tensor_name), ("file", entry.tensor_path)]


_parsed: dict[bytes, _Config] = {}  # The last results. One belongs to the thread that pops it.


def merged_config(current: bytes, added: bytes) -> bytes:
    """`current` with the entries of `added`, which replace those for the same name or file."""
    config = _parsed.pop(current, None) or _Config(current)
    config.add(added)
    _parsed[text := config.text()] = config
    for old in list(_parsed.copy())[:-_CONFIGS_KEPT]:
        _parsed.pop(old, None)
    return text


def _text(config: ProjectorConfig) -> bytes:
    return text_format.MessageToString(config, as_utf8=False).encode()
