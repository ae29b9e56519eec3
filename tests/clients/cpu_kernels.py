"""A vLLM plugin that lets its GPU wheel serve on a CPU, by supplying its few compiled CPU kernels.

They handle one batch of greedy requests without speculation. All else stays vLLM's own.
"""

import torch


def batch(idx_mapping, starts):
    """Each request's place in the batch and in the tables, and its tokens."""
    bounds = starts.tolist()
    for place, row in enumerate(idx_mapping.tolist()):
        yield place, row, slice(bounds[place], bounds[place + 1])


def gather_block_table_cpu(table, output, idx_mapping, *_):
    output[: len(idx_mapping)] = table[idx_mapping.long()]


def compute_slot_mapping_cpu(table, slots, idx_mapping, starts, positions, block_size, _, padding):
    slots.fill_(padding)
    for _, row, tokens in batch(idx_mapping, starts):
        at = positions[tokens]
        slots[tokens] = table[row, at // block_size] * block_size + at % block_size


def prepare_prefill_inputs_cpu(input_ids, _, idx_mapping, starts, all_ids, prompt_lens, computed):
    for _, row, tokens in batch(idx_mapping, starts):
        if computed[row] < prompt_lens[row]:
            input_ids[tokens] = all_ids[row, computed[row] :][: tokens.stop - tokens.start]


def prepare_pos_seq_lens_cpu(idx_mapping, starts, computed, positions, seq_lens):
    seq_lens.zero_()
    for place, row, tokens in batch(idx_mapping, starts):
        seq_lens[place] = computed[row] + tokens.stop - tokens.start
        positions[tokens] = torch.arange(computed[row], seq_lens[place])


def combine_sampled_and_draft_tokens_cpu(
    input_ids, idx_mapping, last, starts, seq_lens, prompt_lens, *_
):
    for place, row, tokens in batch(idx_mapping, starts):
        if seq_lens[place] > prompt_lens[row]:
            input_ids[tokens.stop - 1] = last[row].item()
    return starts[1 : len(idx_mapping) + 1].long() - 1


def post_update_cpu(
    idx_mapping, computed, last, _, sampled, counts, _rejected, starts, all_ids, lens
):
    for place, row, tokens in batch(idx_mapping, starts):
        if row < 0:
            continue
        computed[row] += tokens.stop - tokens.start
        if counts[place]:
            all_ids[row, lens[row]] = last[row] = sampled[place].item()
            lens[row] += 1


def gumbel_sample_cpu(logits, *_, **__):
    return logits.argmax(-1)


def cpu_attn_get_scheduler_metadata(**_):
    return torch.empty(0)


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    (tokens,) = (slots[: len(key)] >= 0).nonzero(as_tuple=True)
    blocks, places = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[blocks, :, places], value_cache[blocks, :, places] = key[tokens], value[tokens]


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    for place, _, tokens in batch(torch.arange(len(query_start_loc) - 1), query_start_loc):
        known, new = int(seq_lens[place]), tokens.stop - tokens.start
        blocks = block_table[place, : -(-known // key_cache.shape[2])].long()
        keys, values = (
            it[blocks].transpose(0, 1).flatten(1, 2)[:, :known] for it in (key_cache, value_cache)
        )
        mask = torch.ones(new, known, dtype=torch.bool).tril(known - new)
        output[tokens] = torch.nn.functional.scaled_dot_product_attention(
            query[tokens].transpose(0, 1), keys, values, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def install():
    from vllm import _cpu_ops
    from vllm.platforms import CpuArchEnum, Platform

    # On x86 it would insist on its compiled kernels.
    Platform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    for name, kernel in globals().items():
        if name.startswith("cpu_") or name.endswith("_cpu"):
            setattr(_cpu_ops, name, kernel)
