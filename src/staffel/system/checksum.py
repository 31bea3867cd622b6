"""CRC-32. zlib-ng's gives the same numbers several times as fast, and a job has to do without it."""

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32

__all__ = ["crc32"]
