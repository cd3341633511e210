"""What replaces SGLang's attention, products and sampling on a CPU, against the formulas."""

from itertools import count, islice
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from reprise.engines.accelerators.cpu import sglang_attention, sglang_kernels


@pytest.mark.parametrize("vocabulary", [700, 768])
def test_seeded_choices_follow_the_probabilities(vocabulary):
    probabilities, draws = torch.zeros(vocabulary), 20_000
    probabilities[[1, 255, 512, 600, 699]] = torch.tensor([0.4, 0.1, 0.05, 0.25, 0.2])
    counting, same, rows = torch.arange(draws), torch.zeros(draws, dtype=torch.int64), probabilities.expand(draws, -1)
    for chosen in [
        sglang_kernels.from_probabilities(rows, counting, same),
        sglang_kernels.from_probabilities(0.3 * rows, same, counting),
    ]:
        shares = chosen.flatten().bincount(minlength=vocabulary) / draws
        assert torch.allclose(shares, probabilities, atol=0.015)
        assert not shares[probabilities == 0].any()


def test_top_k_and_top_p_keep_what_transformers_keeps_and_leave_other_rows_alone():
    torch.manual_seed(0)
    logits, draws, everything = torch.randn(1, 12), 2000, 1 << 30
    limits = [(everything, 1.0), (1, 1.0), (4, 1.0), (everything, 0.6)]
    rows, seeds = logits.softmax(1).expand(draws * len(limits), -1), torch.arange(draws * len(limits))
    top_ks, top_ps = (torch.tensor(each).repeat(draws) for each in zip(*limits, strict=True))
    chosen = sglang_kernels.from_likeliest(rows, top_ks, top_ps, None, False, seeds, seeds).view(draws, -1)
    for (top_k, top_p), own in zip(limits, chosen.T, strict=True):
        expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, logits)).softmax(1)[0]
        shares = own.bincount(minlength=12) / draws
        assert torch.allclose(shares, expected, atol=0.035) and not shares[expected == 0].any()
    assert chosen[:, 0].equal(sglang_kernels.from_probabilities(rows, seeds, seeds)[:: len(limits)])


@st.composite
def requests_in_a_tree(draw):
    """Each has its slots and its number of new tokens. It starts as an earlier one does, for any length."""
    unused, requests = count(1), []
    for _ in range(draw(st.integers(1, 12))):
        before, were_new = draw(st.sampled_from(requests)) if requests else ([], 0)
        cached = len(before) - were_new
        shared = before[: draw(st.sampled_from([cached, min(cached, 30), draw(st.integers(0, cached))]))]
        new = draw(st.sampled_from([1, 1, 1, 3]))
        requests.append((shared + list(islice(unused, new + draw(st.sampled_from([0, 2, 5 if shared else 40])))), new))
    return draw(st.permutations(requests))


@given(requests_in_a_tree(), st.sampled_from([torch.float32, torch.bfloat16]))
def test_attention_sees_each_requests_own_slots_and_no_others(requests, dtype):
    torch.manual_seed(0)
    slots, new = zip(*requests, strict=True)
    keys, values = torch.randn(2, 2 + max(map(max, slots)), 2, 8).to(dtype)
    keys[[0, -1]] = values[[0, -1]] = torch.nan
    query = torch.randn(sum(new), 6, 8).to(dtype)
    table = torch.nn.utils.rnn.pad_sequence([torch.tensor(each, dtype=torch.int32) for each in slots[::-1]], True)
    backend = SimpleNamespace(req_to_token_pool=SimpleNamespace(req_to_token=table))
    batch = SimpleNamespace(
        forward_mode=SimpleNamespace(is_decode=lambda: max(new) == 1, is_idle=lambda: False),
        seq_lens=torch.tensor(list(map(len, slots))),
        extend_seq_lens=torch.tensor(new),
        req_pool_indices=torch.arange(len(slots)).flip(0),
    )
    sglang_attention.plan_pass(None, backend, batch)
    options = {"scaling": 0.3, "is_cross_attn": False, "sliding_window_size": None, "causal": max(new) > 1}
    output = sglang_attention.attend(None, backend, query, torch.empty_like(query), keys, values, **options)

    visible = [own[: len(own) - later] for own, tokens in requests for later in reversed(range(tokens))]
    for token, seen in enumerate(visible):
        k, v = (each[seen].float().repeat_interleave(3, dim=1) for each in (keys, values))
        shares = (0.3 * (k * query[token].float()).sum(2)).softmax(0)
        expected = (shares[:, :, None] * v).sum(0)
        assert torch.allclose(output[token].float(), expected, atol=1e-5 if dtype == torch.float32 else 0.03)


def test_the_keys_of_a_groups_prompt_are_fetched_once(monkeypatch):
    fetched, gather, unused = [], sglang_attention._gather, count(100)
    monkeypatch.setattr(sglang_attention, "_gather", lambda *given: fetched.append(given[1].numel()) or gather(*given))
    # Two groups of eight and the last of a third. All start with one template, and two responses start alike.
    prompts = [[*range(10), *islice(unused, 40)] for _ in range(3)]
    slots = torch.tensor([[*prompts[group], *islice(unused, 4)] for group in [0] * 8 + [1] * 8 + [2]])
    slots[1, 50:52] = slots[0, 50:52]
    cache = torch.randn(400, 1, 8)
    sglang_attention.SingleTokens(slots, torch.full([17], 54), 1, 1)(torch.randn(17, 1, 8), cache, cache, 1.0)
    assert sum(fetched) == 3 * 54 + 17 * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 3, 33, 300])
def test_a_product_follows_its_weight_through_an_update(dtype, rows):
    torch.manual_seed(0)
    layer = torch.nn.Linear(24, 101, dtype=dtype).requires_grad_(False)
    x = torch.randn(rows, 48).to(dtype)[:, ::2]
    for _ in range(2):
        product = sglang_kernels.linear(lambda *_: layer(x), None, layer, x, layer.bias)
        expected = x.float() @ layer.weight.float().T + layer.bias.float()
        assert torch.allclose(product.float(), expected, atol=1e-5 if dtype == torch.float32 else 0.05)
        sglang_kernels.forget_packed()
        layer.weight.data.neg_()
