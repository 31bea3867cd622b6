from staffel.experiments.bench_runs import BenchOptions  # OLD API: use bench_runs.BenchOptions, and delete this file


def Sweep(grid: list[str], _top: int, is_weak: bool, steps: int) -> BenchOptions:
    return BenchOptions(grid, None, is_weak, steps)
