"""Reads the metadata and the list of tensors of a GGUF file, whole or split."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType

from kvactors.errors import ModelError
from kvactors.models.files import damaged

_LONGEST_LIST = 1 << 22
_LENGTH = struct.Struct("<Q")


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, gguf.ReaderTensor]
    file_of: dict[str, int]
    """Which part of a split file each tensor is in."""


class _Reader(gguf.GGUFReader):
    """The package's reader makes NumPy arrays of every token and merge, which takes it many seconds."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY or self.endianess != gguf.GGUFEndian.LITTLE:
            return super()._get_field_parts(orig_offs, raw_type)
        data, at = memoryview(self.data), orig_offs + 12  # type: ignore[arg-type]
        code, count = struct.unpack_from("<IQ", data, orig_offs)
        kind, parts = GGUFValueType(code), list[Any]()
        if count > _LONGEST_LIST or kind == GGUFValueType.ARRAY:
            raise ValueError("its metadata has a list that is nested or too long")
        if kind == GGUFValueType.STRING:
            for _ in range(count):
                start = at + 8
                at = start + _LENGTH.unpack_from(data, at)[0]
                parts.append(data[start:at])
        else:
            parts.append(self._get(at, self.gguf_scalar_to_np[kind], count))
            at += parts[0].nbytes
        return at - orig_offs, parts, range(len(parts)), [GGUFValueType.ARRAY, kind]


def read_header(paths: list[Path]) -> Header:
    header = Header({}, {}, {})
    for index, path in enumerate(paths):
        try:
            if not path.stat().st_size:
                raise EOFError
            reader = _Reader(path)
            metadata = {name: _value(field) for name, field in reader.fields.items()}
        except (EOFError, struct.error, OverflowError) as error:
            raise damaged(path, "it is cut short") from error
        except (ValueError, KeyError, IndexError) as error:
            if "GGMLQuantizationType" in str(error):
                raise ModelError(
                    f"{path} has a tensor type that the `gguf` package lacks: {error}."
                ) from error
            raise damaged(path, error) from error
        if reader.endianess != gguf.GGUFEndian.LITTLE:
            raise ModelError(f"{path} is for big-endian machines. Give a little-endian GGUF file.")
        if (count := metadata.get("split.count") or 1) != len(paths):
            raise ModelError(
                f"{path} is one of {count} parts. Give them names that end in -00001-of-0000N.gguf."
            )
        if index == 0:
            header.metadata.update(metadata)
        header.tensors.update((tensor.name, tensor) for tensor in reader.tensors)
        header.file_of.update((tensor.name, index) for tensor in reader.tensors)
    return header


def _value(field: gguf.ReaderField) -> Any:
    """An f32 gives the shortest decimal that rounds to it, which is what the model's config had."""
    value = field.contents()
    return float(str(np.float32(value))) if field.types == [GGUFValueType.FLOAT32] else value
