"""Runs an export in a job, or in the run's container: python -m staffel.convert RUN STEP TARGET [OPTIONS]"""

import argparse
import signal
import sys
from pathlib import Path

from staffel.convert import export
from staffel.convert.average import describe_steps
from staffel.convert.hugging_face import tokenizer_files
from staffel.data.provenance import recorded_tokenizer
from staffel.errors import StaffelError, explained
from staffel.run.directory import Run


def _tokenizer(request: export.ExportRequest, directory: Path) -> tokenizer_files.Files:
    """Return the tokenizer's files from `directory`, or convert the run's tokenizer if there is no such directory."""
    if directory.is_dir():
        return tokenizer_files.read_files(directory)
    submission = export.writing_submission(request.run, export.checkpoint_at(request.run, request.step))
    return tokenizer_files.convert_run_tokenizer(submission.spec(), recorded_tokenizer(submission), print)


def main() -> int:
    parser = argparse.ArgumentParser()
    for name, kind in (("run", Path), ("step", int), ("target", Path), ("--tokenizer-files", Path), ("--dtype", str)):
        parser.add_argument(name, type=kind)
    parser.add_argument("--shard-bytes", type=int, default=export.SHARD_BYTES)
    parser.add_argument("--overwrite", action="store_true")
    parser.add_argument("--adapter", action=argparse.BooleanOptionalAction)
    parser.add_argument("--average", type=lambda text: tuple(map(int, text.split(","))), default=())
    given = parser.parse_args()
    # Exit cleanly on SIGTERM, so that the export's draft and its hold on the checkpoint are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        options = (given.dtype, given.shard_bytes, given.overwrite, given.adapter, given.average)
        request = export.ExportRequest(Run.open(given.run), given.step, given.target, *options)
        tokenizer_dir = given.tokenizer_files or tokenizer_files.stored_directory(request.run)
        export.export(request, _tokenizer(request, tokenizer_dir))
    except (StaffelError, OSError) as error:
        print(explained(error), file=sys.stderr)
        return getattr(error, "exit_status", 1)
    print(f"Exported {describe_steps(request.steps)} to {request.target}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
