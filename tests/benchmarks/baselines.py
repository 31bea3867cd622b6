"""The loops that Staffel is held against, one process a rank: python -m benchmarks.baselines KIND SPEC.json STEPS

`megatron` is megatron-core as it comes: its local layers, an even split, its cross-entropy, DDP and optimizer.
`transformers` is its Llama, with SDPA and torch's fused AdamW. The last rank prints each step's seconds.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from staffel.spec.kinds import from_json
from staffel.spec.schema import Spec
from staffel.train import cpu_adapter


def stock_model(spec, device):
    model, is_bf16 = spec.model, spec.train.precision == "bf16"
    dtype = torch.bfloat16 if is_bf16 else torch.float32
    config = TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden,
        ffn_hidden_size=model.ffn,
        num_attention_heads=model.heads,
        num_query_groups=model.query_groups,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        normalization="RMSNorm",
        add_bias_linear=False,
        hidden_dropout=0,
        attention_dropout=0,
        pipeline_model_parallel_size=spec.parallel.pipeline,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=is_bf16,
        finalize_model_grads_func=finalize_model_grads,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    gpt = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        model.padded_vocab,
        model.seq,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=model.tied,
        position_embedding_type="rope",
    ).to(device)
    for parameter in gpt.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    sharing = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
    return DistributedDataParallel(config, sharing, Float16Module(config, gpt) if is_bf16 else gpt)


def megatron(spec, device, batch):
    dist.init_process_group("nccl" if spec.on_gpus else "gloo")
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=spec.parallel.pipeline)
    model, seq = stock_model(spec, device), spec.model.seq
    precision = {"bf16": model.config.bf16, "params_dtype": model.config.params_dtype}
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=3e-4, use_distributed_optimizer=True, **precision), [model])
    mask = torch.ones(1, 1, seq, seq, dtype=torch.bool, device=device).triu(1)

    def forward(samples, model):
        ids = next(samples)
        return model(ids[:, :-1], None, mask, labels=ids[:, 1:]), lambda losses: (losses.mean(), losses.detach().mean())

    def step():
        model.zero_grad_buffer()
        optimizer.zero_grad()
        sizes = {"num_microbatches": len(batch), "seq_length": seq, "micro_batch_size": 1}
        losses = get_forward_backward_func()(
            forward_step_func=forward, data_iterator=iter(batch.split(1)), model=model, forward_only=False, **sizes
        )
        assert optimizer.step()[0]
        return float(sum(losses))

    return step


def transformers(spec, device, batch):
    from transformers import LlamaConfig, LlamaForCausalLM

    model = spec.model
    sizes = {"num_hidden_layers": model.layers, "hidden_size": model.hidden, "intermediate_size": model.ffn}
    heads = {"num_attention_heads": model.heads, "num_key_value_heads": model.query_groups}
    config = LlamaConfig(vocab_size=model.padded_vocab, tie_word_embeddings=True, use_cache=False, **sizes, **heads)
    llama = LlamaForCausalLM(config).to(device)
    optimizer = torch.optim.AdamW(llama.parameters(), 3e-4, fused=True)

    def step():
        optimizer.zero_grad()
        for ids in batch[:, :-1].split(1):
            with torch.autocast(device.type, torch.bfloat16, enabled=spec.train.precision == "bf16"):
                (llama(ids, labels=ids).loss / len(batch)).backward()
        norm = torch.nn.utils.clip_grad_norm_(llama.parameters(), 1.0)
        optimizer.step()
        return float(norm)

    return step


def main(kind, path, steps):
    spec = from_json(Spec, json.loads(Path(path).read_text()))
    device = torch.device("cuda", int(os.environ["RANK"])) if spec.on_gpus else torch.device("cpu")
    torch.cuda.set_device(device) if spec.on_gpus else cpu_adapter.install(device)
    batch = torch.randint(spec.model.vocab, (spec.train.global_batch, spec.model.seq + 1), device=device)
    step, seconds = {"megatron": megatron, "transformers": transformers}[kind](spec, device, batch), []
    for _ in range(int(steps)):
        started = time.perf_counter()
        step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    print(json.dumps(seconds), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
