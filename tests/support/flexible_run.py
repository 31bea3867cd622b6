"""A real run that takes two to four of the test cluster's nodes, and the other people's jobs that it competes with."""

from staffel.run.checkpoints import committed
from support import largest_gap, series, wait_for
from support.cluster_run import ClusterRun
from support.samples import check_no_sample_is_repeated_or_lost

TOLERANCE = 1e-5


class FlexibleRun(ClusterRun):
    """The global batch is 24. So a micro-batch of 2 allows two, three and four nodes, and one of 6 leaves out three."""

    def __init__(self, cluster, lab, directory, steps, micro_batch=2):
        super().__init__(cluster, lab, directory, steps)
        # Dropout's masks depend on the number of ranks.
        self.training += ("model.dropout=0", f"train.micro_batch={micro_batch}")
        self.sizes = [nodes for nodes in (2, 3, 4) if 24 % (nodes * micro_batch) == 0]
        self.competitors = {}  # The number of nodes of each competing job.

    def submit(self, *overrides, pause_seconds):
        """Submit the run. The pause is part of each step and is shared by the ranks, so more nodes are faster."""
        self.plant("work_seconds", pause_seconds)
        self.plant("note_samples", 1)
        return super().submit("job.nodes=4", "job.min_nodes=2", "job.min_time=10m", *overrides, pause_seconds=0)

    def add_competitor(self, nodes, *options):
        """Start somebody else's job, which holds its nodes until `end_competitors`."""
        job = ("--parsable", f"--nodes={nodes}", "--exclusive", "--output=/dev/null", "--wrap=sleep 1d", *options)
        job_id = self.cluster.run("sbatch", *job)
        self.competitors[job_id] = nodes
        wait_for(lambda: self.cluster.job(job_id, "State") == "RUNNING", pause_seconds=0.3)

    def end_competitors(self):
        if self.competitors:
            self.cluster.run("scancel", *self.competitors)
        self.competitors.clear()

    def largest_size(self):
        """Return the most nodes that the run can train on beside its competitors, if no node is down."""
        return max(size for size in self.sizes if size <= 4 - sum(self.competitors.values()))

    def await_training_on(self, nodes, seconds=240):
        """Wait until the current attempt has saved on so many nodes, and require that `status` shows them."""

        def has_saved():
            self.await_training()
            launch = self.last("launched")
            return len(launch["nodes"]) == nodes and launch["attempt"] == self.last("saved")["attempt"]

        wait_for(has_saved, seconds, pause_seconds=0.2)
        status = self.status()
        assert (status["state"], status["nodes"]) == ("running", nodes), status

    def nodes_by_step(self):
        """Return the number of nodes on which each step was trained. Of two lines for one step, the later counts."""
        sizes = {launch["attempt"]: len(launch["nodes"]) for launch in self.events("launched")}
        return {line["step"]: sizes[line["attempt"]] for line in self.run.metrics.read()}

    def finish(self):
        """Let the run finish at full speed, and require a rigid, undisturbed run's losses and samples."""
        self.plant("work_seconds", 0)
        self.end_competitors()
        reference = self._reference()
        status = self.await_end()
        assert status["state"] == "finished", status
        assert committed.newest(self.run).step == status["step"]
        check_no_sample_is_repeated_or_lost(self, self.run, status["step"], self.nodes_by_step().get)
        assert series(self.run, "lr") == series(reference, "lr")
        assert self.loss_gap() < TOLERANCE, self.loss_gap()
        return status

    def loss_gap(self):
        fields = ("loss", "validation_loss")
        return max(largest_gap(series(self.run, field), series(self._reference(), field)) for field in fields)

    def _reference(self):
        return self.lab.reference(*self.training, "train.micro_batch=24", "checkpoint.every_steps=1000")
