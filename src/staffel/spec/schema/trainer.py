"""Declares the trainer's half of a spec: the model, its layout, the optimizer and the data."""

from dataclasses import dataclass
from typing import Literal

from staffel.spec.schema.experts import Experts
from staffel.spec.schema.keys import (
    BRANCH,
    DERIVED,
    FIXED,
    FREE,
    IGNORED,
    REQUIRED,
    TRAINING,
    IndexList,
    PathText,
    Untyped,
    key,
    section,
)
from staffel.spec.schema.latent import Latent
from staffel.spec.schema.launch import LaunchSpec
from staffel.spec.schema.lora import Lora
from staffel.spec.schema.rope import RopeScaling
from staffel.spec.schema.window import Window

VOCAB_MULTIPLE = 256
MAX_LAYERS = 1024
# The fields under `megatron:` that add or remove weights.
STRUCTURAL_MEGATRON_FIELDS = ("add_bias_linear", "add_qkv_bias", "attention_output_gate", "qk_layernorm")
# The fields that change what the same weights compute.
FUNCTIONAL_MEGATRON_FIELDS = (
    *("activation_func_clamp_value", "apply_residual_connection_post_layernorm", "glu_linear_offset"),
    *("no_rope_freq", "rotary_interleaved", "softmax_scale", "window_size"),
)
# The fields that mean the same as a key of `model`.
MEGATRON_SYNONYMS = {"qk_layernorm": "qk_norm", "add_qkv_bias": "qkv_bias"}
# Nsight Systems records while the NVTX range of this name is open.
NVTX_CAPTURE = "profiled"


@dataclass
class InitFrom:
    SHORTHAND = "path"

    path: str | None = key(
        None, "Another run, a Megatron-LM checkpoint, or a Hugging Face model's name or directory.", FIXED
    )
    step: int | None = key(None, "The checkpoint's step. Unset: the newest at the first submit.", FIXED, least=1)
    load: Literal["weights", "all"] = key(
        "weights", "What to load. `all` adds the optimizer state, step, schedule and data position.", FIXED
    )


@dataclass
class Model:
    family: str | None = key(
        None, "The model family, as `qwen3`. Unset: a dense decoder, exported as the first family that fits.", FIXED
    )
    layers: int = key(REQUIRED, "The number of transformer layers.", FIXED, least=1, most=MAX_LAYERS)
    hidden: int = key(REQUIRED, "The hidden size.", FIXED, least=1, most=10**6)
    ffn: int = key(
        DERIVED, "The MLP's width. Unset: about 8/3 x hidden for swiglu, else 4 x.", FIXED, least=1, most=10**7
    )
    heads: int = key(REQUIRED, "The number of attention heads.", FIXED, least=1, most=4096)
    query_groups: int = key(DERIVED, "The number of key and value heads. Unset: `heads`.", FIXED, least=1, most=4096)
    head_dim: int = key(DERIVED, "The width of a head. Unset: hidden / heads.", FIXED, least=2, most=10**6)
    vocab: int = key(
        REQUIRED, "The vocabulary's size. Staffel pads it, and masks the padding.", FIXED, least=2, most=10**8
    )
    seq: int = key(REQUIRED, "The sequence length: the tokens in a sample.", BRANCH, least=1, most=10**8)
    activation: str = key("swiglu", "The MLP's activation: swiglu, gelu in its exact form, or a plug-in's.", FIXED)
    tied: bool = key(True, "Whether the output layer shares the embedding's weights.", FIXED)
    rope_base: float = key(10000.0, "The base of the rotary position embedding (RoPE).", BRANCH, above=0)
    rope_scaling: RopeScaling = section(RopeScaling)
    rope_layers: list[int] = key(
        [1], "Which layers have RoPE, as a pattern that repeats. SmolLM3 has `[1, 1, 1, 0]`.", FIXED, least=0, most=1
    )
    window: Window = section(Window)
    norm_position: Literal["before", "after"] = key(
        "before", "Whether attention and MLP have an RMSNorm on their inputs or, as in OLMo 2, on their outputs.", FIXED
    )
    qk_norm: Literal["all_heads"] | bool = key(
        False, "RMSNorm on queries and keys: `true` for each head, as in Qwen3, or over `all_heads`, as in OLMo.", FIXED
    )
    qkv_bias: bool = key(False, "Biases on the queries, keys and values, as in Qwen2.", FIXED)
    dropout: float = key(0.0, "Dropout on embeddings, attention and residual branches.", TRAINING, least=0, below=1)
    init_std: float = key(
        0.02,
        "The initial weights' standard deviation, divided by sqrt(2 x layers) for residual outputs.",
        FIXED,
        above=0,
    )
    norm_eps: float = key(1e-5, "RMSNorm's epsilon.", FIXED, above=0)
    latent: Latent = section(Latent)
    experts: Experts = section(Experts)

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim or self.head_dim

    @property
    def attention_dim(self) -> int:
        """The width of a head in the attention kernel. Latent attention pads queries, keys and values to one width."""
        return max(self.head_dim + self.latent.rope_dim, self.value_dim) if self.latent.kv_rank else self.head_dim

    @property
    def attention_width(self) -> int:
        """The mean width of all heads' queries and of their values, to which attention's FLOPs are proportional."""
        return self.heads * (self.head_dim + self.latent.rope_dim * bool(self.latent.kv_rank) + self.value_dim) // 2

    @property
    def expert_ffn(self) -> int:
        return self.experts.ffn or self.ffn

    @property
    def padded_vocab(self) -> int:
        """The vocabulary's padded size. It is the same in every layout, so that a checkpoint's shapes are too."""
        return -(-self.vocab // VOCAB_MULTIPLE) * VOCAB_MULTIPLE


@dataclass
class Parallel:
    tensor: int = key(1, "The tensor-parallel size: ranks that share each matrix.", FREE, least=1, most=1024)
    pipeline: int = key(1, "The number of pipeline stages.", FREE, least=1, most=1024)
    virtual_pipeline: int = key(1, "Model chunks per stage. Above 1 interleaves them.", FREE, least=1, most=1024)
    context: int = key(1, "The context-parallel size: ranks that share each sample.", FREE, least=1, most=1024)
    expert: int = key(
        1, "The expert-parallel size: ranks of a stage that divide each layer's experts.", FREE, least=1, most=4096
    )
    sequence: bool = key(True, "Use sequence parallelism if `tensor` is above 1.", FREE)
    split: Literal["balanced", "even"] | list[int] = key(
        "balanced",
        "How the stages share the layers, also as a list: `[18, 14]`. `balanced` makes up for the output layer.",
        FREE,
        least=1,
        most=1024,
    )
    recompute: Literal["none", "selective", "full"] = key("none", "Which activations to recompute, not store.", FREE)
    overlap: bool = key(True, "Reduce gradients and gather weights while the ranks compute.", FREE)
    tensor_overlap: bool | None = key(
        None, "Overlap tensor-parallel messages, in Transformer Engine. Unset: on if the GPUs have multicast.", FREE
    )
    bucket_parameters: int = key(
        100_000_000,
        "The least parameters in a gradient bucket, which holds whole layers. It grows beyond 100 replicas.",
        FREE,
        least=1,
    )


@dataclass
class BatchRamp:
    start: int | None = key(None, "The first step's batch size. Unset: there is no ramp.", TRAINING, least=1)
    increment: int | None = key(None, "The samples that each increase adds. Unset: `start`.", TRAINING, least=1)
    tokens: int | None = key(
        None, "The batch size grows evenly to `train.global_batch` over this many tokens.", TRAINING, least=1
    )


@dataclass
class Train:
    steps: int = key(
        DERIVED, "The run's length in steps. Of `steps`, `tokens` and `epochs`, the one set last wins.", FREE, least=1
    )
    tokens: int | None = key(None, "The run's length in tokens, rounded up to a whole step.", FREE, least=1)
    epochs: float | None = key(
        None,
        "The run's length in passes over `data.sets`, which `submit` turns into tokens.",
        FREE,
        above=0,
        most=10**6,
    )
    global_batch: int = key(REQUIRED, "The global batch size: the samples in a step.", TRAINING, least=1, most=10**7)
    batch_ramp: BatchRamp = section(BatchRamp)
    micro_batch: int = key(1, "The samples that a rank takes at a time.", FREE, least=1, most=10**7)
    precision: Literal["fp32", "bf16", "fp16", "fp8"] = key(
        "bf16", "The number format. fp8 needs Transformer Engine.", TRAINING
    )
    kernels: Literal["auto", "transformer_engine", "torch"] = key(
        "auto", "Whose kernels run. `auto` takes Transformer Engine on GPUs if it is installed, except in fp32.", FREE
    )
    document_attention: bool = key(
        False, "A token attends only to its own document. Instruction data turns it on.", TRAINING
    )
    eod_loss: bool = key(
        True, "Count the loss where the input ends a document. `false` is Megatron's `--eod-mask-loss`.", TRAINING
    )
    z_loss: float = key(0.0, "Adds this times the squared logsumexp to the loss. PaLM used 1e-4.", TRAINING, least=0)
    losses: list[str] = key([], "Plug-ins' losses, which weigh the tokens or add terms to the cross-entropy.", TRAINING)
    chunked_loss: bool = key(True, "Compute the output layer and the loss in parts, and never hold all logits.", FREE)
    compile: bool | None = key(
        None, "Fuse the small operations with torch.compile. Unset: on GPUs, unless `deterministic`.", FREE
    )
    deterministic: bool = key(False, "Use slower GPU kernels that give the same bits each time.", FREE)
    # Fixed, because another seed would repeat data.
    seed: int = key(42, "Decides the initial weights, the sample order and dropout.", FIXED, least=0)

    @property
    def needs_eod(self) -> bool:
        return self.document_attention or not self.eod_loss


@dataclass
class LrSchedule:
    """The keys that shape the learning rate."""

    lr: float = key(3e-4, "The peak learning rate.", TRAINING, least=0)
    min_lr: float = key(0.0, "The learning rate at `decay_steps`, and after it.", TRAINING, least=0)
    warmup_steps: int = key(
        0, "The steps of linear warm-up. Of its steps, tokens and share, the one set last wins.", TRAINING, least=0
    )
    decay_steps: int = key(
        DERIVED,
        "The decay's last step. Unset: the run's length at that submit, plus one if the decay ends at 0.",
        TRAINING,
        least=1,
    )
    decay_start: int | None = key(
        None, "The decay starts from this step's learning rate. Unset: after the warm-up.", TRAINING, least=1
    )
    schedule: Literal["cosine", "linear", "1-sqrt", "wsd", "constant"] = key(
        "cosine", "The decay's shape. wsd is warmup-stable-decay.", TRAINING
    )
    cooldown_steps: int | None = key(
        None, "The steps of wsd's linear decay. Unset: a tenth of `decay_steps`.", TRAINING, least=1
    )
    rewarm_start: int | None = key(
        None, "After this step the learning rate rises to `lr` again, and then decays.", TRAINING, least=1
    )
    rewarm_steps: int | None = key(None, "The steps of the warm-up after `rewarm_start`.", TRAINING, least=1)
    rewarm_from: float | None = key(
        None, "The learning rate that this warm-up starts from. Unset: the run's at that step.", TRAINING, least=0
    )


@dataclass
class EarlierLrSchedule(LrSchedule):
    until: int = key(REQUIRED, "The last step that followed this schedule.", IGNORED, least=1)


@dataclass
class Muon:
    momentum: float = key(0.95, "Muon's Nesterov momentum.", TRAINING, least=0, below=1)
    update_rms: float = key(
        0.2, "The root mean square of Muon's update, as a multiple of `lr`. AdamW's is about 0.2.", TRAINING, above=0
    )


@dataclass
class Optim(LrSchedule):
    name: str = key("adamw", "The optimizer: `adamw`, `muon` for the hidden matrices, or a plug-in's.", FIXED)
    warmup_tokens: int | None = key(None, "The warm-up's length in tokens, in place of steps.", TRAINING, least=0)
    warmup_share: float | None = key(
        None, "The warm-up's length as a share of the tokens up to the decay's end.", TRAINING, least=0, below=1
    )
    cooldown_tokens: int | None = key(
        None, "The length of wsd's decay in tokens, in place of steps.", TRAINING, least=1
    )
    cooldown_share: float | None = key(
        None, "The length of wsd's decay as a share of the tokens up to its end.", TRAINING, above=0, most=1
    )
    earlier: list[EarlierLrSchedule] = key(
        [], "Set by `submit`: the schedules before a later decay or warm-up.", IGNORED
    )
    weight_decay: float = key(0.1, "The weight decay. Norms and biases get none.", TRAINING, least=0)
    weight_decay_embedding: bool = key(
        True, "Whether the weight decay applies to the embedding, and so to a tied output layer.", TRAINING
    )
    betas: list[float] = key([0.9, 0.95], "AdamW's two betas.", TRAINING, least=0, below=1)
    eps: float = key(1e-8, "AdamW's epsilon.", TRAINING, above=0)
    clip: float = key(1.0, "The norm that gradients are clipped to. 0 turns clipping off.", TRAINING, least=0)
    muon: Muon = section(Muon)


@dataclass
class DatasetEntry:
    SHORTHAND = "path"

    name: str = key("", "The dataset's name in summaries and metrics. Unset: taken from the path.", FREE)
    path: str | list[str] = key(
        REQUIRED,
        "A `.bin`/`.idx` prefix, a `.jsonl` or `.parquet` of examples, a directory or a glob, or a list.",
        FREE,
    )
    weight: float | None = key(None, "Its relative share of the samples. If none is set: by size.", FREE, least=0)

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path


@dataclass
class Phase:
    from_tokens: int = key(REQUIRED, "The phase begins when the run has read this many tokens.", TRAINING, least=1)
    weights: dict[str, float] = key(
        {}, "Relative shares, by the datasets' names. A dataset that is left out is not read.", TRAINING, least=0
    )


@dataclass
class LearntTokens:
    bos: int | None = key(
        None, "Set by `submit`: the start token of the documents, which an export adds.", FREE, least=0
    )
    stop_ids: list[int] | None = key(None, "Set by `submit`: ids besides `data.eod` that end an answer.", FREE, least=0)
    special_tokens: bool = key(
        False, "Set by `submit`: whether documents were tokenised with `--special-tokens`.", FREE
    )


@dataclass
class Data:
    root: PathText | None = key(None, "Where relative dataset paths start. Unset: the current directory.", FREE)
    tokenizer: str | None = key(None, "The tokenizer that made the token files. Unset: the one that they record.", FREE)
    eod: int | None = key(
        None, "The id that ends a document. Unset: the one that the token files record.", FREE, least=0
    )
    allow_bos_mismatch: bool = key(
        False,
        "Accept token files whose start token is not the other files', or not the one that the weights know.",
        FREE,
    )
    learnt: LearntTokens = section(LearntTokens)
    chat_template: PathText | None = key(None, "A Jinja file that renders the examples. Unset: the tokenizer's.", FREE)
    skip_long: bool = key(False, "Leave out examples that are longer than a sample. Otherwise they are refused.", FREE)
    sets: list[DatasetEntry] = key([], "The training datasets. Their weights hold until the first phase.", FREE)
    phases: list[Phase] = key([], "Later blends, as `{from_tokens: 2.5T, weights: {web: 1, code: 2}}`.", TRAINING)
    stage: Literal["none", "scratch", "node"] = key(
        "none", "Copy the datasets before training: to scratch, or on to each node's own disk.", FREE
    )
    stage_dir: PathText | None = key(
        None, "Where runs share the staged copies. Unset: `staged` under the site's scratch.", FREE
    )


@dataclass
class Validation:
    every_steps: int = key(1000, "Validate this often, and at the end. 0 turns validation off.", FREE, least=0)
    batches: int = key(1, "Global batches to validate per dataset, the same ones each time.", FREE, least=1)
    samples: int | None = key(
        None, "Samples to validate per dataset, in place of `batches`, whatever the batch size.", FREE, least=1
    )
    seed: int | None = key(
        None, "Chooses the samples. Unset: 42 in a new run, so that all runs validate on the same.", FREE, least=0
    )
    # Fixed, because another split would train on what was held out.
    split: float | list[float] = key(
        0.005,
        "The share of each dataset's documents to hold out, from all over it, or Megatron's `990,5,5`.",
        FIXED,
        least=0,
    )
    sets: list[DatasetEntry] = key([], "Further datasets, used whole and only for validation.", FREE)


@dataclass
class Spikes:
    rollback: bool = key(
        False, "After a loss spike or a non-finite step, go back to a checkpoint and skip the batches at fault.", FREE
    )
    factor: float = key(
        1.2, "A spike is a loss this many times the recent median, and far outside its noise.", FREE, above=1
    )
    skip_steps: int = key(10, "How many batches to skip, ending with the spike's own.", FREE, least=1)
    max_rollbacks: int = key(3, "The run gives up after this many rollbacks with no new checkpoint.", FREE, least=1)


@dataclass
class Profile:
    tool: Literal["torch", "nsys"] | None = key(None, "Trace with PyTorch's profiler, or with Nsight Systems.", FREE)
    steps: IndexList = key("4-5", "The step to trace, or one range of steps.", FREE)
    ranks: IndexList = key("0", "The ranks to trace, as `0,4-7`.", FREE)
    nsys: str = key("nsys", "The `nsys` program as the ranks find it: in the image, if there is one.", FREE)
    nsys_options: list[str] = key([], "Further options of `nsys profile`.", FREE)
    memory: bool = key(False, "Record where each GPU tensor is allocated, for out-of-memory snapshots.", FREE)


@dataclass
class Spec(LaunchSpec):
    """A whole spec: the launcher's keys, and those of Staffel's own trainer."""

    plugins: list[PathText] = key([], "Your own Python files or packages, which are frozen into the run.", TRAINING)
    init_from: InitFrom = section(InitFrom)
    model: Model = section(Model)
    lora: Lora = section(Lora)
    parallel: Parallel = section(Parallel)
    train: Train = section(Train)
    optim: Optim = section(Optim)
    data: Data = section(Data)
    validation: Validation = section(Validation)
    spikes: Spikes = section(Spikes)
    profile: Profile = section(Profile)
    megatron: dict[str, Untyped] = key({}, "Other fields of megatron-core's `TransformerConfig`.", TRAINING)

    def __post_init__(self) -> None:
        for field, model_key in MEGATRON_SYNONYMS.items():
            if self.megatron.get(field) is True and isinstance(getattr(self.model, model_key), bool):
                setattr(self.model, model_key, self.megatron.pop(field))

    @property
    def replica_ranks(self) -> int:
        """The number of ranks that hold one copy of the model, and so work on the same samples."""
        return self.parallel.tensor * self.parallel.pipeline * self.parallel.context

    @property
    def data_parallel(self) -> int:
        return self.ranks // self.replica_ranks

    @property
    def optimizer_shards(self) -> int:
        """The number of ranks that hold the same weights, and divide their optimizer state."""
        return self.data_parallel * self.parallel.context

    @property
    def expert_shards(self) -> int:
        """The number of ranks that hold the same routed experts. Tensor parallelism does not split those."""
        return self.ranks // (self.parallel.pipeline * self.parallel.expert)

    @property
    def bucket_parameters(self) -> int:
        """The least size of a gradient bucket.

        By default, each rank's slice has a million parameters or more, as in Megatron-LM. With smaller slices, NCCL's
        rings are bound by latency.
        """
        return self.parallel.bucket_parameters * max(100, self.optimizer_shards) // 100

    @property
    def micro_batches(self) -> int:
        """How many micro-batches a rank takes in a step."""
        return self.train.global_batch // (self.data_parallel * self.train.micro_batch)

    @property
    def tokens_per_step(self) -> int:
        """The tokens of a step with the whole batch, after any ramp."""
        return self.train.global_batch * self.model.seq

    @property
    def validation_samples(self) -> int:
        """How many samples of each dataset are validated, if it holds out that many."""
        return self.validation.samples or self.validation.batches * self.train.global_batch

    @property
    def sequence_parallel(self) -> bool:
        return self.parallel.sequence and self.parallel.tensor > 1

    @property
    def prefers_transformer_engine(self) -> bool:
        """Whether the ranks use Transformer Engine if it is installed.

        They never do on a CPU, with LoRA, or with `train.kernels: torch`. In fp32 it has no fused attention, so `auto`
        then picks it only if `megatron.window_size` is set.
        """
        if not self.on_gpus or self.lora.rank or self.train.kernels == "torch":
            return False
        return self.train.kernels != "auto" or self.train.precision != "fp32" or bool(self.megatron.get("window_size"))

    @property
    def tensor_overlap_obstacle(self) -> str | None:
        """The first thing that `parallel.tensor_overlap` needs and this spec lacks, if any."""
        needs = {
            "sequence parallelism": self.sequence_parallel,
            "Transformer Engine": self.prefers_transformer_engine,
            "attention that is not latent": not self.model.latent.kv_rank,
            "bf16 or fp8": self.train.precision in ("bf16", "fp8"),
            "each tensor group within a node": self.job.ranks_per_node % self.parallel.tensor == 0,
            # Transformer Engine may move each rank to the GPU with its local rank's number.
            "GPUs in the order of the ranks": all(pin.gpu in (None, n) for n, pin in enumerate(self.site.node.pinning)),
            "train.deterministic=false": not self.train.deterministic,
        }
        return next((need for need, is_met in needs.items() if not is_met), None)

    @property
    def compiles(self) -> bool:
        """Whether the ranks use torch.compile. It picks kernels by timing, so results may differ between starts."""
        return self.on_gpus and not self.train.deterministic if self.train.compile is None else self.train.compile
