"""Encodes TensorBoard's event files. Its own writer would need its package in every image, and cannot add to a file."""

import functools
import math
import struct
from collections.abc import Iterator, Mapping
from typing import BinaryIO

_LARGEST_FLOAT32 = 3.4028234e38
_HEAD_BYTES, _CHECKSUM_BYTES = 12, 4
# An event begins with its time and the tag of its step.
_BEFORE_STEP_BYTES = 10
# The fields' numbers, from TensorBoard's event.proto and summary.proto.
_FILE_VERSION, _SUMMARY, _SESSION_LOG, _VALUE, _TAG = 3, 5, 7, 1, 1
_WALL_TIME, _STEP, _SIMPLE_VALUE, _STATUS_START = b"\x09", b"\x10", b"\x15", b"\x08\x01"


def file_header(epoch_seconds: float, first_step: int) -> bytes:
    """Return a file's first events. They start a session, so TensorBoard drops what it has from `first_step` on."""
    version = _event(epoch_seconds, 0, _field(_FILE_VERSION, b"brain.Event:2"))
    return version + _event(epoch_seconds, first_step, _field(_SESSION_LOG, _STATUS_START))


def step_event(epoch_seconds: float, step: int, scalars: Mapping[str, float]) -> bytes:
    values = b"".join(_value_prefix(name) + _float32(value) for name, value in scalars.items())
    return _event(epoch_seconds, step, _field(_SUMMARY, values))


def step_event_ends(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """Yield the step and the end offset of each `step_event` in the file, up to where a killed writer stopped."""
    end = file.tell()
    while len(head := file.read(_HEAD_BYTES)) == _HEAD_BYTES:
        size = int.from_bytes(head[:8], "little")
        if head != _record_head(size) or len(body := file.read(size + _CHECKSUM_BYTES)) < size + _CHECKSUM_BYTES:
            return
        end += _HEAD_BYTES + len(body)
        step = 0
        for index in range(_BEFORE_STEP_BYTES, size):
            step |= (body[index] & 0x7F) << 7 * (index - _BEFORE_STEP_BYTES)
            if body[index] < 0x80:
                break
        if body[index + 1] >> 3 == _SUMMARY:
            yield step, end


def _event(epoch_seconds: float, step: int, content: bytes) -> bytes:
    body = _WALL_TIME + struct.pack("<d", epoch_seconds) + _STEP + _varint(step) + content
    return _record_head(len(body)) + body + _checksum(body)


@functools.lru_cache
def _record_head(size: int) -> bytes:
    return (length := struct.pack("<Q", size)) + _checksum(length)


@functools.cache
def _value_prefix(name: str) -> bytes:
    return _field(_VALUE, _field(_TAG, name.encode(errors="replace")) + _SIMPLE_VALUE + bytes(4))[:-4]


def _float32(value: float) -> bytes:
    return struct.pack("<f", math.copysign(math.inf, value) if abs(value) > _LARGEST_FLOAT32 else value)


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _checksum(data: bytes) -> bytes:
    """Return the CRC-32C, masked as in TFRecord files."""
    crc, table = 0xFFFFFFFF, _crc_table()
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [crc >> 1 ^ (0x82F63B78 if crc & 1 else 0) for crc in table]
    return table
