"""Reads an untrusted pickle without running any of its code, in time and memory that grow only with its size.

Python's own unpickler cannot promise that: it allocates whatever a length or a memo index claims, and it hashes and
copies values that a few bytes can make huge. This reader knows the binary protocols, 2 to 5, which torch writes.
"""

import gc
import io
import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

# What unpickling and unzipping raise for malformed bytes.
MALFORMED = (
    *(zipfile.BadZipFile, EOFError, LookupError, ValueError, TypeError, AttributeError),
    *(MemoryError, OverflowError, RuntimeError, zlib.error, struct.error),
)
# The index of a distributed checkpoint takes about 140 bytes for each chunk of each tensor.
MOST_BYTES = 1 << 30
# After `_FREE_OBJECTS`, a pickle may make one list, dict or object per 3 bytes. A real index makes one per 9 bytes.
_FREE_OBJECTS, _BYTES_AN_OBJECT = 100_000, 3
_MOST_NAME_CHARACTERS, _MOST_ARGUMENTS, _MOST_NUMBER_BYTES = 1024, 1024, 1024

# The opcodes, under the names that `pickletools` documents.
_MARK, _STOP, _POP, _POP_MARK, _DUP, _PROTO, _FRAME = b"(.012\x80\x95"
_BININT, _BININT1, _BININT2, _BINFLOAT, _LONG1, _LONG4 = b"JKMG\x8a\x8b"
_SHORT_BINUNICODE, _BINUNICODE, _BINUNICODE8, _BINSTRING, _SHORT_BINSTRING = b"\x8cX\x8dTU"
_SHORT_BINBYTES, _BINBYTES, _BINBYTES8, _BYTEARRAY8 = b"CB\x8e\x96"
_MEMOIZE, _BINPUT, _LONG_BINPUT, _BINGET, _LONG_BINGET = b"\x94qrhj"
_EMPTY_TUPLE, _TUPLE, _TUPLE1, _TUPLE2, _TUPLE3 = b")t\x85\x86\x87"
_EMPTY_LIST, _APPEND, _APPENDS, _EMPTY_DICT, _SETITEM, _SETITEMS = b"]ae}su"
_EMPTY_SET, _ADDITEMS, _FROZENSET = b"\x8f\x90\x91"
_GLOBAL, _STACK_GLOBAL, _REDUCE, _NEWOBJ, _NEWOBJ_EX, _BUILD, _BINPERSID = b"c\x93R\x81\x92bQ"
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, _EMPTY_TUPLE: ()}
_NUMBERS = {_BININT: struct.Struct("<i"), _BININT2: struct.Struct("<H"), _BINFLOAT: struct.Struct(">d")}
# How many bytes give the length of the value that follows.
_TEXTS = {_SHORT_BINUNICODE: 1, _BINUNICODE: 4, _BINUNICODE8: 8, _SHORT_BINSTRING: 1, _BINSTRING: 4}
_SIZED = _TEXTS | {_SHORT_BINBYTES: 1, _BINBYTES: 4, _BINBYTES8: 8, _BYTEARRAY8: 8, _LONG1: 1, _LONG4: 4}
_INDEX = struct.Struct("<I")


class Placeholder:
    """Stands in for a pickled class or object, and only records its name, arguments and state."""

    __slots__ = ("arguments", "name", "state")

    def __init__(self, name: str, arguments: tuple[Any, ...] = ()) -> None:
        self.name, self.arguments = name, arguments
        self.state: Any = None

    def __repr__(self) -> str:
        return f"{self.name}(...)"


def opened(path: Path) -> IO[bytes]:
    # Opening a pipe would wait for its writer, and a device may never end.
    if path.exists() and not path.is_file():
        raise ValueError("it is not a plain file")
    return path.open("rb")


def unpickle(file: IO[bytes]) -> Any:
    """Return a file's value, or raise one of MALFORMED. Sets come as lists, and objects as a `Placeholder`."""
    if file.seek(0, io.SEEK_END) > MOST_BYTES:
        raise ValueError(f"it is larger than the {MOST_BYTES >> 20:,} MiB that a pickle may have")
    file.seek(0)
    # The garbage collector would scan the millions of objects of a large index again and again.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return _Unpickler(file.read()).run()
    finally:
        if was_collecting:
            gc.enable()


class _Unpickler:
    """Runs the pickle format's stack machine, but never imports or calls anything."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: list[Any] = []
        self._objects = 0

    def run(self) -> Any:
        """Return the pickle's value. The opcodes that fill a large index are handled here, the most frequent first."""
        data, stack, memo, at = self._data, self._stack, self._memo, 0
        while True:
            code = data[at]
            at += 1
            if code == _MEMOIZE:
                memo.append(stack[-1])
            elif code == _BINGET:
                stack.append(memo[data[at]])
                at += 1
            elif code == _LONG_BINGET:
                stack.append(memo[_INDEX.unpack_from(data, at)[0]])
                at += 4
            elif code == _BININT1:
                stack.append(data[at])
                at += 1
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            elif code == _MARK:
                self._marks.append(len(stack))
            elif code in _BUILDERS:
                stack.append(_BUILDERS[code](self, code))
                self._objects += 1
                if self._objects > _FREE_OBJECTS + at // _BYTES_AN_OBJECT:
                    raise ValueError("it makes more objects than its size accounts for")
            elif code in _CHANGES:
                _CHANGES[code](self, code)
            elif code == _STOP:
                return stack.pop()
            else:
                at = self._with_operand(code, at)

    def _with_operand(self, code: int, at: int) -> int:
        """Carry out an opcode that is followed by an operand, and return the position after the operand."""
        data = self._data
        if code in _NUMBERS:
            self._stack.append(_NUMBERS[code].unpack_from(data, at)[0])
            return at + _NUMBERS[code].size
        if code in _SIZED:
            start = at + _SIZED[code]
            if (end := start + int.from_bytes(data[at:start], "little")) > len(data):
                raise ValueError("a value is longer than the file")
            self._stack.append(_value(code, data[start:end]))
            return end
        if code in (_BINPUT, _LONG_BINPUT):
            end = at + (1 if code == _BINPUT else 4)
            self._remember(int.from_bytes(data[at:end], "little"))
            return end
        if code == _GLOBAL:
            middle = data.index(b"\n", at)
            end = data.index(b"\n", middle + 1)
            self._stack += [data[at:middle].decode(), data[middle + 1 : end].decode()]
            self._stack.append(self.named(code))
            return end + 1
        if code in (_PROTO, _FRAME):
            return at + (1 if code == _PROTO else 8)
        raise ValueError(f"it has the opcode {code:#04x}, which torch does not write")

    def _remember(self, index: int) -> None:
        """Store the top of the stack in the memo. Picklers number their values in order, from 0 or from 1."""
        if index > len(self._memo) + 1:
            raise ValueError(f"its memo jumps to entry {index:,}")
        self._memo += [None] * (index + 1 - len(self._memo))
        self._memo[index] = self._stack[-1]

    def _taken(self, start: int) -> list[Any]:
        taken = self._stack[start:]
        del self._stack[start:]
        return taken

    def empty(self, code: int) -> Any:
        return {} if code == _EMPTY_DICT else []

    def packed(self, code: int) -> tuple[Any, ...]:
        return tuple(self._taken(self._marks.pop() if code in (_TUPLE, _FROZENSET) else _TUPLE1 - 1 - code))

    def named(self, _: int) -> Placeholder:
        module, name = self._taken(-2)
        if not (type(module) is type(name) is str and len(module) + len(name) <= _MOST_NAME_CHARACTERS):
            raise ValueError("a class has an impossible name")
        return Placeholder(f"{module}.{name}")

    def called(self, code: int) -> Any:
        kind, arguments, *_ = self._taken(-3 if code == _NEWOBJ_EX else -2)
        if type(arguments) is not tuple or len(arguments) > _MOST_ARGUMENTS:
            raise ValueError("an object has impossible arguments")
        if kind.name == "torch.Size" and arguments and type(arguments[0]) is tuple:
            return arguments[0]
        return {} if kind.name == "collections.OrderedDict" else Placeholder(kind.name, arguments)

    def set_state(self, _: int) -> None:
        """Give a `Placeholder` its state. A `state_dict`'s attributes are dropped."""
        state = self._stack.pop()
        if type(self._stack[-1]) is Placeholder:
            self._stack[-1].state = state

    def set_items(self, code: int) -> None:
        items = self._taken(-2 if code == _SETITEM else self._marks.pop())
        if type(target := self._stack[-1]) is dict:
            for key, value in zip(items[::2], items[1::2], strict=True):
                target[key if type(key) is str else _key(key)] = value

    def extend(self, code: int) -> None:
        items = self._taken(-1 if code == _APPEND else self._marks.pop())
        if type(self._stack[-1]) is list:
            self._stack[-1] += items

    def rearrange(self, code: int) -> None:
        """Duplicate or drop values. A persistent id, by which torch names a storage, stays on the stack as it is."""
        if code == _DUP:
            self._stack.append(self._stack[-1])
        elif code != _BINPERSID:
            self._taken(-1 if code == _POP else self._marks.pop())


_BUILDERS = {
    **dict.fromkeys((_EMPTY_DICT, _EMPTY_LIST, _EMPTY_SET), _Unpickler.empty),
    **dict.fromkeys((_TUPLE, _TUPLE1, _TUPLE2, _TUPLE3, _FROZENSET), _Unpickler.packed),
    **dict.fromkeys((_REDUCE, _NEWOBJ, _NEWOBJ_EX), _Unpickler.called),
    _STACK_GLOBAL: _Unpickler.named,
}
_CHANGES = {
    **dict.fromkeys((_SETITEM, _SETITEMS), _Unpickler.set_items),
    **dict.fromkeys((_APPEND, _APPENDS, _ADDITEMS), _Unpickler.extend),
    **dict.fromkeys((_DUP, _POP, _POP_MARK, _BINPERSID), _Unpickler.rearrange),
    _BUILD: _Unpickler.set_state,
}


def _value(code: int, content: bytes) -> str | bytes | int:
    if code in _TEXTS:
        return content.decode(errors="surrogatepass")
    if code not in (_LONG1, _LONG4):
        return content
    if len(content) > _MOST_NUMBER_BYTES:
        raise ValueError("a number has too many digits")
    return int.from_bytes(content, "little", signed=True)


def _key(key: Any) -> Any:
    """Return `key` or, if hashing it is unsafe, a stand-in: a tuple can take forever, and large numbers can collide."""
    is_harmless = isinstance(key, Placeholder | None) or (isinstance(key, int) and abs(key) < 1 << 32)
    return key if is_harmless else Placeholder(type(key).__name__)
