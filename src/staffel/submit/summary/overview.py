"""What `submit` shows a person before the job queues."""

from collections.abc import Iterator

from staffel.cluster.sites.pinning import is_derived_on_node
from staffel.data.corpus.datasets import TokenStream, initial_blend
from staffel.data.corpus.packing import PackedExamples
from staffel.models.lr_schedule import learning_rate
from staffel.models.parameters import parameters, trained_parameters
from staffel.plan.failures import DAY
from staffel.spec.notation import format_bytes, format_count, format_indices
from staffel.spec.validation.partition_limits import qos_to_name, time_limit
from staffel.storage.archive import Archive
from staffel.submit.checks.file_systems import purge_notes
from staffel.submit.delivery import for_login_node
from staffel.submit.proposal import Proposal
from staffel.submit.summary.schedule_ahead import Course

# Up to about four epochs, repeated data is nearly as good as new (Muennighoff et al. 2023, arXiv 2305.16264).
_MANY_EPOCHS = 4


def summary(proposal: Proposal) -> list[str]:
    spec, course = proposal.spec, Course(proposal)
    blocks: dict[str, list[str]] = {
        "Model": [
            f"{format_count(parameters(spec.model, spec.megatron))} parameters, {spec.model.layers} layers, "
            + spec.train.precision,
            *_adapters(proposal),
        ],
        "Length": [*course.length(), *_start(proposal)],
        "Job": [_job(proposal)],
        "Layout": [_layout(proposal)],
        "Plan": list(_plan(proposal, course)),
        "Pinning": list(_pinning(proposal)),
        "Data": list(_data(proposal, course.epochs())),
        "Phases": list(course.phases()),
        "Tokens": list(_tokens(proposal)),
        "Staging": list(_staging(proposal)),
        "Changes": [str(change) for change in proposal.changes],
        "Rate": list(course.rates()),
        "Run": [spec.run_dir],
        "Archive": list(_archive(proposal)),
        "Purge": list(purge_notes(spec)),
    }
    return [f"{title if not row else '':8} {line}" for title, lines in blocks.items() for row, line in enumerate(lines)]


def cautions(proposal: Proposal) -> Iterator[str]:
    yield from proposal.warnings
    course = Course(proposal)
    yield from course.cautions()
    for name, epochs in course.epochs().items():
        if epochs > _MANY_EPOCHS:
            yield f"Set {name} comes {epochs:.1f} times. Lower its weight, unless you mean to repeat it."
    optim, steps = proposal.spec.optim, proposal.spec.train.steps
    # A decay to 0 is whole if it ends one step after the run.
    if optim.decay_steps > steps + (optim.min_lr == 0) and optim.schedule != "constant":
        yield (
            f"The run ends before its decay does, at rate {learning_rate(optim, steps):.3g}. "
            f"For a whole decay, set optim.decay_steps={steps}."
        )
    if optim.decay_steps < steps and optim.schedule != "constant":
        yield f"From optim.decay_steps={optim.decay_steps} to the end at step {steps}, the rate stays {optim.min_lr}."


def _start(proposal: Proposal) -> Iterator[str]:
    if proposal.checkpoint:
        yield f"continues from step {proposal.checkpoint.step:,}"


def _adapters(proposal: Proposal) -> Iterator[str]:
    if (lora := proposal.spec.lora).rank:
        yield f"LoRA of rank {lora.rank} on a {lora.base} base trains {format_count(trained_parameters(proposal.spec))}"


def _job(proposal: Proposal) -> str:
    spec, job = proposal.spec, proposal.spec.job
    hardware = f"{spec.site.node.gpu_model or 'GPU'}" if spec.on_gpus else "CPU"
    size = f"{job.nodes} x {job.ranks_per_node} ranks on {hardware}"
    size += f", {job.spare_nodes} spare" if job.spare_nodes and spec.on_slurm else ""
    asked = {"partition": job.partition, "QOS": qos_to_name(spec), "account": job.account, "time": time_limit(spec)}
    details = [f"{name} {value}" for name, value in asked.items() if value]
    return ", ".join([spec.site.name, size, *(details if spec.on_slurm else [])])


def _layout(proposal: Proposal) -> str:
    spec, parallel = proposal.spec, proposal.spec.parallel
    sizes = f"TP{parallel.tensor} x PP{parallel.pipeline} x CP{parallel.context} x DP{spec.data_parallel}"
    extras = [
        f"layers {'/'.join(map(str, spec.stage_layers))}" * (parallel.pipeline > 1),
        f"{parallel.virtual_pipeline} chunks a stage" * (parallel.virtual_pipeline > 1),
        "sequence parallel" * spec.sequence_parallel,
        f"{spec.micro_batches} micro-batches of {spec.train.micro_batch}",
    ]
    return ", ".join([sizes, *filter(None, extras)])


def _plan(proposal: Proposal, course: Course) -> Iterator[str]:
    if not (plan := proposal.plan):
        yield from ["none: `staffel plan --gpu NAME` needs to be told this site's GPU"] * proposal.spec.on_gpus
        return
    fit = "fits" if plan.fits else "does not fit"
    memory = f"{plan.needed_gib:.1f} of {plan.machine.gpu.memory_gib:.1f} GiB"
    yield f"{fit}: {memory}; about {plan.step.seconds:.3g} s a step"
    left = plan.seconds_for(course.steps_left, course.done_tokens) / DAY / plan.days
    expected = plan.expected()
    yield (
        f"{left * plan.days:.3g} days and {format_count(left * plan.gpu_hours)} GPU hours; "
        f"with failures and the queue, {left * expected.days:.3g} and {format_count(left * expected.gpu_hours)}"
    )


def _pinning(proposal: Proposal) -> Iterator[str]:
    chooser = "the node" if is_derived_on_node(proposal.spec) else "Slurm"
    for pin in proposal.pins:
        cores = f"cores {format_indices(pin.cores)}" if pin.cores else f"{pin.core_count} cores that {chooser} picks"
        parts = [f"rank {pin.local_rank}", cores, None if pin.gpu is None else f"GPU {pin.gpu}", pin.nic]
        yield " -> ".join(filter(None, parts))


def _data(proposal: Proposal, epochs: dict[str, float]) -> Iterator[str]:
    spec, seq, total = proposal.spec, proposal.spec.model.seq, sum(initial_blend(proposal.sets).values())
    declared = spec.data.sets + spec.validation.sets
    found = {each.name: each for each in proposal.sets}
    width = max(len(each.name) for each in declared)
    for name in (each.name for each in declared):
        if not (each := found.get(name)):
            yield f"{name:{width}}  not found"
        elif each.weight or any(phase.weights.get(name) for phase in spec.data.phases):
            # With phases, the shares have lines of their own.
            share = "" if spec.data.phases else f"{(each.weight or 0) / total:6.1%}  "
            repeats = f"  {epochs[name]:.2f} epochs" if name in epochs else ""
            yield f"{name:{width}}  {share}{format_count(each.training(seq).tokens):>5} tokens{repeats}"
            yield from (f"{'':{width}}  {line}" for line in _packing(each.training(seq), each.validation(seq)))
        else:
            yield f"{name:{width}}  validation only, {format_count(each.validation(seq).tokens)} tokens"


def _packing(training: TokenStream | PackedExamples, validation: TokenStream | PackedExamples) -> Iterator[str]:
    if isinstance(training, PackedExamples) and isinstance(validation, PackedExamples):
        packed = f"{training.count:,} examples in {training.windows:,} samples, {training.padding_share:.1%} padding"
        yield f"{packed}; {validation.count:,} held out"


def _tokens(proposal: Proposal) -> Iterator[str]:
    data, recorded = proposal.spec.data, proposal.tokenizer
    name, eod = (recorded.name, recorded.eod) if recorded else (data.tokenizer, data.eod)
    if parts := list(filter(None, (name, None if eod is None else f"documents end with id {eod}"))):
        yield ", ".join(parts)


def _staging(proposal: Proposal) -> Iterator[str]:
    spec, staging, items = proposal.spec, proposal.staging, proposal.to_stage
    if not staging:
        return
    here = sum(item.size for item in for_login_node(spec, staging, items))
    shares = {"from here": here, "in a CPU job": sum(item.size for item in items) - here}
    copies = " and ".join(f"{format_bytes(size)} {how}" for how, size in shares.items() if size)
    if staging.files and all(file.is_in_place for file in staging.files):
        yield "the data lies on scratch already"
    else:
        yield f"to {staging.directory}" + (f": {copies}, before the job starts" if copies else "")
    if spec.data.stage == "node":
        yield "and on to each node's own disk" + ", with the image" * bool(spec.container.image)


def _archive(proposal: Proposal) -> Iterator[str]:
    if archive := Archive.from_spec(proposal.spec):
        yield str(archive.path)
        if proposal.spec.site.is_login_only(archive.path):
            yield "Only login nodes see it. Keep `staffel sync RUN --follow` running, or call it from cron."
