"""Attention for SGLang on a CPU.

SGLang's own loops over the requests, and computes a cached prefix's attention again for each request that extends it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import embedding_bag, pad, scaled_dot_product_attention

# About as many requests can be scored against a key in the time that it takes to fetch it.
_QUERIES_FOR_A_READ = 8
_SHORTEST_STRETCH = 8


class SingleTokens:
    """Attention for requests with one new token each. What all layers need is worked out once.

    The keys of a prefix that several requests share are read once. Values are summed where they lie in the cache.
    """

    def __init__(self, slots: torch.Tensor, lengths: torch.Tensor, heads: int, kv_heads: int) -> None:
        """`slots` has a row of places in the cache for each request, of which `lengths` count."""
        shared, group = _shared_prefixes(slots, lengths)
        self._to_table, self._from_table = _table_of(group, kv_heads)
        prefixes, in_prefix = _window(slots, torch.zeros_like(shared), shared)
        rests, in_rest = _window(slots, shared, lengths)
        one_of_each = group.new_zeros(int(group.max()) + 1).index_copy_(0, group, torch.arange(len(group)))
        self._prefix_rows, self._rest_rows = (_rows(each, kv_heads) for each in (prefixes[one_of_each], rests))
        self._mask = torch.where(torch.cat([in_prefix, in_rest], dim=1), 0.0, -torch.inf)[:, None, None]
        self._value_rows = _rows(torch.cat([prefixes, rests], dim=1), kv_heads)
        self._value_rows = self._value_rows.repeat_interleave(heads // kv_heads, dim=1).flatten(0, 1)

    def __call__(self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float) -> torch.Tensor:
        kv_heads, width = keys.shape[1:]
        keys, values = keys.view(-1, width), values.view(-1, width)
        # The query heads that share a key head take the place of query positions.
        grouped = (query.float() * scale).unflatten(1, (kv_heads, -1))
        scores = grouped @ _gather(keys, self._rest_rows).mT
        if self._prefix_rows.numel():
            scores = torch.cat([self._prefix_scores(grouped, keys), scores], dim=3)
        shares = scores.add_(self._mask).softmax(dim=3).to(values.dtype).view(self._value_rows.shape)
        return embedding_bag(self._value_rows, values, mode="sum", per_sample_weights=shares).view(query.shape)

    def _prefix_scores(self, grouped: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        prefixes = _gather(keys, self._prefix_rows)
        by_group = grouped.flatten(0, 1).index_select(0, self._to_table).view(*prefixes.shape[:2], -1, keys.shape[1])
        scores = (by_group @ prefixes.mT).view(len(self._to_table), -1).index_select(0, self._from_table)
        return scores.view(*grouped.shape[:3], -1)


def _table_of(group: torch.Tensor, kv_heads: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices from [requests, heads] to a padded [groups, heads, members], and back."""
    members, order = group.bincount(), group.argsort(stable=True)
    in_group = torch.empty_like(order)
    in_group[order] = torch.arange(len(order)) - (members.cumsum(0) - members)[group[order]]
    back = (_rows(group[:, None], kv_heads)[:, :, 0] * members.max() + in_group[:, None]).flatten()
    there = back.new_zeros(len(members) * kv_heads * int(members.max()))
    return there.index_copy_(0, back, torch.arange(len(back))), back


def _shared_prefixes(slots: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """How many of its first slots each request has in common with its group, and the number of that group.

    None are shared if the padding of groups and prefixes would cost more than it saves.
    """
    visible = torch.arange(slots.shape[1]) < lengths[:, None]
    slots = torch.where(visible, slots, 0)
    users = slots[visible].bincount(minlength=1)[slots] * visible
    # Responses that start with the same few words stay in their prompt's group.
    ends_a_stretch = (users > 1) & (users == pad(users, (_SHORTEST_STRETCH, 0))[:, : users.shape[1]])
    shared = (ends_a_stretch * torch.arange(1, 1 + users.shape[1])).amax(dim=1)
    # The cache is a tree, so requests that have the last of these slots in common have all of them.
    last = torch.where(shared > 0, slots.gather(1, (shared - 1).clamp(min=0)[:, None])[:, 0], -1)
    _, group, members = last.unique(return_inverse=True, return_counts=True)
    # The rest is padded to the longest, so a group's last survivor must not bring its prompt there.
    shared = torch.where(members[group] == 1, lengths, shared)
    of_prefixes = len(members) * shared.max() * (1 + members.max() / _QUERIES_FOR_A_READ)
    if of_prefixes + len(slots) * (lengths - shared).max() < len(slots) * lengths.max():
        return shared, group
    return torch.zeros_like(shared), torch.zeros_like(group)


def _window(slots: torch.Tensor, starts: torch.Tensor, stops: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Padding repeats a request's own first slot: an unused one may hold NaN, which no mask hides."""
    places = starts[:, None] + torch.arange(int((stops - starts).max()))
    inside = places < stops[:, None]
    return slots.gather(1, places * inside), inside


def _rows(slots: torch.Tensor, kv_heads: int) -> torch.Tensor:
    """From [requests, tokens] to [requests, heads, tokens], in a cache that has a row for each slot and head."""
    return slots[:, None] * kv_heads + torch.arange(kv_heads)[:, None]


def _gather(cache: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return cache.index_select(0, rows.view(-1)).view(*rows.shape, cache.shape[1]).float()


@dataclass
class _Plan:
    single_places: torch.Tensor
    """Where the requests with one new token have it, among the batch's new tokens."""
    single_slots: torch.Tensor
    single_lengths: torch.Tensor
    runs: list[tuple[slice, torch.Tensor]]
    """For each request with several new tokens: their places, and all its slots."""
    singles: SingleTokens | None = None


def plan_pass(_: None, backend: Any, batch: Any) -> None:
    """Runs once before each forward pass, and works out what `attend` needs in every layer."""
    if batch.forward_mode.is_idle():
        return
    lengths = batch.seq_lens.long()
    new = torch.ones_like(lengths) if batch.forward_mode.is_decode() else batch.extend_seq_lens.long()
    slots = backend.req_to_token_pool.req_to_token[batch.req_pool_indices, : int(lengths.max())].long()
    ends, single = new.cumsum(0), new == 1
    runs = [
        (slice(int(ends[request] - new[request]), int(ends[request])), slots[request, : lengths[request]])
        for request in (new > 1).nonzero()[:, 0]
    ]
    backend.plan = _Plan(ends[single] - 1, slots[single], lengths[single], runs)


def attend(
    original: Callable[..., torch.Tensor],
    backend: Any,
    query: torch.Tensor,
    output: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    *batch: Any,
    **options: Any,
) -> torch.Tensor:
    """Replaces SGLang's attention, in both decoding and prefill (which SGLang calls extending)."""
    plan, scale = backend.plan, options["scaling"]
    is_plain = options["sliding_window_size"] is None and not options["is_cross_attn"] and keys.dtype == query.dtype
    if not is_plain or (plan.runs and not options["causal"]):
        return original(backend, query, output, keys, values, *batch, **options)
    if len(plan.single_places):
        if plan.singles is None:
            plan.singles = SingleTokens(plan.single_slots, plan.single_lengths, query.shape[1], keys.shape[1])
        if not plan.runs:
            return output.copy_(plan.singles(query, keys, values, scale))
        output[plan.single_places] = plan.singles(query[plan.single_places], keys, values, scale)
    for places, slots in plan.runs:
        q, k, v = (each.transpose(0, 1)[None] for each in (query[places], keys[slots], values[slots]))
        visible = causal_lower_right(q.shape[2], k.shape[2])
        output[places] = scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)[0].transpose(0, 1)
    return output
