"""A loop of stock megatron-core that saves as Megatron-LM does, and the hook that gives Staffel its batches."""

import argparse
import dataclasses
import json
import multiprocessing
import signal

import torch

from support.forking import _CONTEXT

SAVED_AT, STEPS, BATCH, SEQ, ROWS, LR = 4, 8, 4, 32, 128, 3e-3
ARGS = {
    **{"num_layers": 4, "hidden_size": 48, "ffn_hidden_size": 80, "num_attention_heads": 4, "kv_channels": 12},
    **{"group_query_attention": True, "num_query_groups": 2, "padded_vocab_size": ROWS, "rotary_base": 500},
    **{"swiglu": True, "normalization": "RMSNorm", "norm_epsilon": 1e-5, "position_embedding_type": "rope"},
    **{"untie_embeddings_and_output_weights": True, "seq_length": SEQ, "consumed_train_samples": SAVED_AT * BATCH},
    **{"params_dtype": torch.float32, "exit_signal": signal.SIGTERM, "lr": LR, "global_batch_size": BATCH},
}


def batch_of(step):
    """Each id follows from the one before, so that there is something to learn."""
    starts = torch.randint(120, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return (starts + 7 * torch.arange(SEQ + 1)) % 120


def feed_its_batches(skipped=0):
    from megatron.core import parallel_state

    from staffel.train.trainer import Trainer

    original = Trainer.step

    def step(trainer, number, batch):
        ids = batch_of(skipped + number).split(len(batch.tokens))[parallel_state.get_data_parallel_rank()]
        tokens, labels = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()
        return original(trainer, number, dataclasses.replace(batch, tokens=tokens, labels=labels))

    Trainer.step = step


def train(root):
    """Leaves a checkpoint for each form of the optimizer under `root`, and returns the losses."""
    # megatron's writer forks, which a pool's process may not.
    (process := _CONTEXT.Process(target=_train, args=(root,))).start()
    process.join()
    assert process.exitcode == 0
    return json.loads((root / "losses.json").read_text())


def _train(root):
    from megatron.core import parallel_state
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    from support.probes import alone

    alone()
    parallel_state.initialize_model_parallel()
    # It would spawn one, which imports everything again.
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()
    model, optimizer = _build()
    losses = [_step(model, optimizer, step) for step in range(1, SAVED_AT + 1)]
    for form in ("fully_reshardable", "dp_reshardable"):
        _save(model, optimizer, root / form, form)
    _save(model, optimizer, root / "newer", "dp_reshardable", is_newer=True)
    losses += [_step(model, optimizer, step) for step in range(SAVED_AT + 1, STEPS + 1)]
    (root / "losses.json").write_text(json.dumps(losses))
    model, optimizer = _build(is_bucketed=True)
    _step(model, optimizer, 1)
    _save(model, optimizer, root / "padded_buckets", "fully_reshardable")
    model, optimizer = _build(is_distributed=False)
    for step in range(1, SAVED_AT + 1):
        _step(model, optimizer, step)
    _save(model, optimizer, root / "undistributed", "fully_reshardable")


def _build(*, is_bucketed=False, is_distributed=True):
    from megatron.core import tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    sizes = {name: ARGS[name] for name in ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads")}
    llama = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu, "normalization": "RMSNorm"}
    llama |= {"add_bias_linear": False, "hidden_dropout": 0, "attention_dropout": 0, "init_method_std": 0.1}
    config = TransformerConfig(**sizes, **llama, num_query_groups=2, finalize_model_grads_func=finalize_model_grads)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    layers = get_gpt_layer_local_spec(normalization="RMSNorm")
    torch.manual_seed(0)
    gpt = GPTModel(config, layers, ROWS, SEQ, position_embedding_type="rope", rotary_base=500)
    for parameter in gpt.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    sharing = DistributedDataParallelConfig(
        use_distributed_optimizer=is_distributed, overlap_grad_reduce=is_bucketed, bucket_size=1
    )
    model = DistributedDataParallel(config, sharing, gpt)
    settings = OptimizerConfig(
        lr=LR, adam_beta2=0.95, weight_decay=0, clip_grad=1.5, use_distributed_optimizer=is_distributed
    )
    return model, get_megatron_optimizer(settings, [model])


def _step(model, optimizer, step):
    from megatron.core.pipeline_parallel import get_forward_backward_func

    def forward(_, model):
        ids, mask = batch_of(step), torch.ones(1, 1, SEQ, SEQ, dtype=torch.bool).triu(1)
        return model(ids[:, :-1], None, mask, labels=ids[:, 1:]), lambda losses: (losses.mean(), losses.mean().item())

    model.zero_grad_buffer()
    optimizer.zero_grad()
    sizes = {"num_microbatches": 1, "seq_length": SEQ, "micro_batch_size": BATCH}
    schedule = get_forward_backward_func()
    (loss,) = schedule(forward_step_func=forward, data_iterator=None, model=model, forward_only=False, **sizes)
    assert optimizer.step()[0]
    return loss


def _save(model, optimizer, root, form, *, is_newer=False):
    """`is_newer` puts the arguments where later releases do."""
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.transformer.enums import AttnBackend

    args = argparse.Namespace(**ARGS, attention_backend=AttnBackend.auto, save=root)
    metadata = {"distrib_optim_sharding_type": form, "dp_cp_group": parallel_state.get_data_parallel_group(True)}
    state = {"args": args, "iteration": SAVED_AT, "model": model.module.sharded_state_dict(metadata=metadata)}
    state["optimizer"] = optimizer.sharded_state_dict(state, metadata=metadata)
    (directory := root / f"iter_{SAVED_AT:07}").mkdir(parents=True)
    if is_newer:
        common = {name: state.pop(name) for name in ("args", "iteration")}
        state["common_state"] = dist_checkpointing.mapping.ShardedObject("common_state", common, (1,), (0,))
    dist_checkpointing.save(state, str(directory))
    if is_newer:
        (directory / "common.pt").unlink()
    (root / "latest_checkpointed_iteration.txt").write_text(str(SAVED_AT))
