"""Rebuilds the lab's model as transformers' Llama, independently of Staffel's export."""

import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint import load as load_checkpoint

LAYERS, HIDDEN, FFN, HEADS, GROUPS, VOCAB, SEQ, BATCH = 4, 48, 80, 4, 2, 120, 32, 24
MODEL = ("model.rope_base=500", "model.norm_eps=1e-3", "optim.weight_decay=0.5")


def read_weights(directory):
    stored = FileSystemReader(directory).read_metadata().state_dict_metadata
    tensors = {key: torch.empty(facts.size) for key, facts in stored.items() if not key.startswith("optimizer")}
    load_checkpoint(tensors, checkpoint_id=directory, no_dist=True)
    return tensors


def as_llama(weights, tied):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=HIDDEN,
        intermediate_size=FFN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=GROUPS,
        rms_norm_eps=1e-3,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        tie_word_embeddings=tied,
    )
    embedding = weights["embedding.word_embeddings.weight"][:VOCAB]
    llama_weights = {
        "model.embed_tokens.weight": embedding,
        "lm_head.weight": embedding if tied else weights["output_layer.weight"][:VOCAB],
        "model.norm.weight": weights["decoder.final_layernorm.weight"],
    }
    for index in range(LAYERS):
        layer = {
            key.removeprefix("decoder.layers."): value[index] for key, value in weights.items() if ".layers." in key
        }
        by_group = layer["self_attention.linear_qkv.weight"].view(GROUPS, -1, HIDDEN // HEADS, HIDDEN)
        query, key, value = (part.reshape(-1, HIDDEN) for part in by_group.split([HEADS // GROUPS, 1, 1], dim=1))
        gate, up = layer["mlp.linear_fc1.weight"].chunk(2)
        parts = {
            "input_layernorm": layer["self_attention.linear_qkv.layer_norm_weight"],
            "self_attn.q_proj": query,
            "self_attn.k_proj": key,
            "self_attn.v_proj": value,
            "self_attn.o_proj": layer["self_attention.linear_proj.weight"],
            "post_attention_layernorm": layer["mlp.linear_fc1.layer_norm_weight"],
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": layer["mlp.linear_fc2.weight"],
        }
        llama_weights |= {f"model.layers.{index}.{name}.weight": tensor for name, tensor in parts.items()}
    model = transformers.LlamaForCausalLM(config)
    model.load_state_dict(llama_weights)
    return model
