"""Passes pieces of files from node to node, so that the shared file system is read once and not once per node."""

import hmac
import socket
import socketserver
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress

from staffel.errors import StaffelError
from staffel.storage.copier import Copier
from staffel.storage.partial_copy import Piece, Sink, split_into_pieces
from staffel.storage.receipts import SourceFile

# A request is the job's token, the file's number and the piece's. The answer is the piece's checksum, then the piece.
_REQUEST, _CHECKSUM = struct.Struct("<32sII"), struct.Struct("<I")


class PeerTransfer(socketserver.ThreadingTCPServer):
    """Serves the listed files to peers that know the job's token, and fetches pieces from such peers."""

    daemon_threads, block_on_close, request_queue_size = True, False, 128

    def __init__(self, copier: Copier, items: Sequence[SourceFile], token: str, timeout_seconds: float) -> None:
        super().__init__(("", 0), socketserver.BaseRequestHandler)
        self._copier, self._token, self._timeout_seconds = copier, token.encode(), timeout_seconds
        self._pieces = [split_into_pieces(item) for item in items]
        self._file_numbers = {item.name: number for number, item in enumerate(items)}
        self._failed_peers: set[tuple[str, int]] = set()
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def finish_request(self, request: object, client_address: object) -> None:
        """Answer a peer's request as soon as this node has the piece. A bad request gets no answer."""
        assert isinstance(request, socket.socket)
        request.settimeout(self._timeout_seconds)
        with suppress(OSError, StaffelError, IndexError, struct.error), request.makefile("rb") as incoming:
            token, file_number, piece_number = _REQUEST.unpack(incoming.read(_REQUEST.size))
            if hmac.compare_digest(token, self._token):
                piece = self._pieces[file_number][piece_number]
                file, checksum = self._copier.wait_for_piece(piece)
                with file:
                    request.sendall(_CHECKSUM.pack(checksum))
                    if piece.size:
                        request.sendfile(file, piece.offset, piece.size)

    def fetch(self, peers: Sequence[tuple[str, int]], piece: Piece, sink: Sink) -> int | None:
        """Fetch a piece from the first peer that works, and return its checksum. Return None if all peers fail."""
        for peer in (peer for peer in peers if peer not in self._failed_peers):
            with (
                suppress(OSError, struct.error),
                socket.create_connection(peer, self._timeout_seconds) as connection,
                connection.makefile("rb") as incoming,
            ):
                connection.sendall(_REQUEST.pack(self._token, self._file_numbers[piece.item.name], piece.number))
                checksum: int = _CHECKSUM.unpack(incoming.read(_CHECKSUM.size))[0]
                if piece.receive(incoming, sink) == checksum:
                    return checksum
            self._failed_peers.add(peer)
        return None
