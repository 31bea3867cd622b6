"""Delays the staging of a token file, by holding the lock on its copy."""

from contextlib import closing
from pathlib import Path

from staffel.data.tokenfile import TokenFile
from staffel.storage.receipts import STATE_DIRECTORY
from staffel.storage.staging import StagedFile
from staffel.system.locks import Locks


def holding_staging_lock(prefix):
    """Hold the lock on a token file's staged copy, as another run does while it copies the file."""
    file = TokenFile.open(str(prefix))
    locks = Locks(Path("staged", STATE_DIRECTORY, "lock"))
    assert locks.take(StagedFile(file.prefix, file.fingerprint).name + ".bin")
    return closing(locks)
