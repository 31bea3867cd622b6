"""Compares the runs of a sweep with separate runs."""

_RESULTS = ("step", "loss", "grad_norm", "lr", "tokens", "global_batch", "validation_loss", "validation_losses")


def results(run):
    """Return what each step that counts has given, without its timings."""
    history = run.metric_history()
    history.refresh()
    return [{name: line.get(name) for name in _RESULTS} for line in history.lines(0, history.last_step)]


def trained_steps(run):
    """Return the steps that the run has trained itself."""
    return [line["step"] for line in run.metrics.read() if line["attempt"]]
