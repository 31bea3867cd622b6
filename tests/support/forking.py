"""Starts ranks by forking them from one process that has imported torch, which saves five seconds a rank."""

import multiprocessing
import os
import sys

from staffel.cluster.scheduler.rank_processes import exit_from_status

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["staffel.train.rank"])


def in_own_process(function, *arguments):
    """For code that patches torch or joins a process group. Returns its result, or raises its error."""
    with _CONTEXT.Pool(1) as pool:
        result = pool.apply_async(function, arguments)
        result.wait(240)
        if result.ready():
            # The trainer catches the TERM with which the pool would end its worker.
            pool.close()
            pool.join()
        return result.get(0)


class ForkedRanks:
    def __init__(self, rank_fault, attempt, _command, environment, ranks):
        arguments = [(attempt, environment, rank, rank_fault) for rank in range(ranks)]
        self._processes = [_CONTEXT.Process(target=_rank, args=each) for each in arguments]
        for process in self._processes:
            process.start()

    def have_ended(self):
        statuses = [process.exitcode for process in self._processes]
        return any(statuses) or None not in statuses

    def exits(self):
        return [
            exit_from_status(rank, process.exitcode) for rank, process in enumerate(self._processes) if process.exitcode
        ]

    def launcher_output(self):
        return []

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()


def _rank(attempt, environment, rank, rank_fault):
    import torch

    from staffel.train.__main__ import main

    pins = attempt.submission.read("pinning")
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank % len(pins)), GLOO_SOCKET_IFNAME="lo")
    os.sched_setaffinity(0, pins[rank % len(pins)]["cores"])
    torch.set_num_threads(1)
    log = os.open(attempt.run.rank_log(attempt.number, rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if rank_fault:
        rank_fault()
    status = main(str(attempt.submission.path))
    sys.stdout.flush()
    os._exit(status)
