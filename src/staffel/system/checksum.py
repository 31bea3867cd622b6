"""Provides `crc32` from zlib-ng, which is several times as fast, or from zlib where a job lacks that package."""

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32

__all__ = ["crc32"]
