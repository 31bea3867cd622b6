"""Provides CRC-32: zlib-ng's, which is several times as fast, or zlib's equal one where a job lacks that package."""

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32

__all__ = ["crc32"]
