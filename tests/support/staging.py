from contextlib import closing
from pathlib import Path

from staffel.data.locks import Locks
from staffel.data.receipts import BOOKS
from staffel.data.staging import StagedFile
from staffel.data.tokenfile import TokenFile


def holding_up(prefix):
    """Hold the lock on a token file's staged copy, as another run does while it copies the file."""
    file = TokenFile.open(str(prefix))
    locks = Locks(Path("staged", BOOKS, "lock"))
    assert locks.take(StagedFile(file.prefix, file.fingerprint).name + ".bin")
    return closing(locks)
