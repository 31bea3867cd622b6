"""Hands pieces of files from node to node, so that the shared file system is read once and not once a node."""

import hmac
import socket
import socketserver
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress

from staffel.errors import StaffelError
from staffel.storage.copier import Copier, Fetch
from staffel.storage.partial_copy import PIECE_BYTES, Sink, piece_size, pump
from staffel.storage.receipts import Item

_REQUEST = struct.Struct("<32sII")  # the job's token, the item's number, the piece's
_CHECKSUM = struct.Struct("<I")


class Lender(socketserver.ThreadingTCPServer):
    """Serves the listed items alone, and only to those who know the job's token."""

    daemon_threads, block_on_close, request_queue_size = True, False, 128

    def __init__(self, copier: Copier, items: Sequence[Item], token: str, patience_seconds: float) -> None:
        super().__init__(("", 0), socketserver.BaseRequestHandler)
        self._copier, self._items, self._token, self._patience_seconds = copier, items, token.encode(), patience_seconds
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        request.settimeout(self._patience_seconds)
        with suppress(OSError, StaffelError, IndexError, struct.error), request.makefile("rb") as incoming:
            token, number, index = _REQUEST.unpack(incoming.read(_REQUEST.size))
            if hmac.compare_digest(token, self._token):
                file, checksum = self._copier.hand_out(item := self._items[number], index)
                with file:
                    request.sendall(_CHECKSUM.pack(checksum))
                    if size := piece_size(item, index):
                        request.sendfile(file, index * PIECE_BYTES, size)


class Borrower:
    """Takes each piece from the first lender that has not failed yet, and only then from the shared file system."""

    def __init__(
        self,
        lenders: Sequence[tuple[str, int]],
        items: Sequence[Item],
        token: str,
        patience_seconds: float,
        last: Fetch,
    ) -> None:
        self.shared_bytes = 0
        self._lenders, self._token, self._patience_seconds, self._last = lenders, token.encode(), patience_seconds, last
        self._numbers = {item.name: number for number, item in enumerate(items)}
        self._failed: set[tuple[str, int]] = set()
        self._counting = threading.Lock()

    def fetch(self, item: Item, index: int, sink: Sink) -> int:
        for lender in self._lenders:
            if lender not in self._failed:
                with suppress(OSError, struct.error):
                    if (checksum := self._ask(lender, item, index, sink)) is not None:
                        return checksum
                self._failed.add(lender)
        checksum = self._last(item, index, sink)
        with self._counting:
            self.shared_bytes += piece_size(item, index)
        return checksum

    def _ask(self, lender: tuple[str, int], item: Item, index: int, sink: Sink) -> int | None:
        with socket.create_connection(lender, self._patience_seconds) as line, line.makefile("rb") as incoming:
            line.sendall(_REQUEST.pack(self._token, self._numbers[item.name], index))
            (checksum,) = _CHECKSUM.unpack(incoming.read(_CHECKSUM.size))
            return checksum if pump(incoming, piece_size(item, index), sink) == checksum else None
