"""``torch.compile`` with Inductor, against the same code run eagerly. Each graph costs seconds."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import metrics
from torch.testing import assert_close


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(8, 16), nn.LayerNorm(16), nn.Linear(16, 8)

    def forward(self, tokens):
        x = self.norm(self.embedding(tokens))[:, None]
        x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return F.cross_entropy(self.head(F.gelu(x)).view(-1, 8), tokens.flatten())


def test_training_on_a_device_that_is_not_the_current_one():
    torch.manual_seed(0)
    plain, tokens = Model(), torch.randint(8, (2, 8))
    model = copy.deepcopy(plain).to("cuda:1")
    loss, expected = torch.compile(model, mode="max-autotune")(tokens.to("cuda:1")), plain(tokens)
    assert loss.device == torch.device("cuda:1")
    loss.backward()
    expected.backward()
    assert metrics.generated_kernel_count > 1
    assert_close(loss.cpu(), expected)
    assert_close([p.grad.cpu() for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_the_race_checker_knows_reads_from_writes():
    @torch.compile(dynamic=True)
    def accumulate(total, x, factor):
        total += x.sin() * factor

    x, one, other = (torch.ones(4, device="cuda") for _ in range(3))
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    accumulate(one, x, torch.tensor(2.0))
    with torch.cuda.stream(side):
        accumulate(other, x, torch.tensor(3.0))
    with pytest.raises(RuntimeError, match=r"(?s)stream-race.*a kernel of Inductor's writes it on stream"):
        other.add(1)
        torch.cuda.synchronize()
    torch.cuda.synchronize()
    assert_close(other.cpu(), 1 + 3 * torch.ones(4).sin())


def test_a_graph_that_needs_triton_says_that_it_is_not_compiled():
    from torch.nn.attention.flex_attention import flex_attention

    q = torch.randn(1, 1, 16, 16, device="cuda")
    with pytest.warns(UserWarning, match="cannot compile flex_attention, so aot_eager runs"):
        assert_close(torch.compile(flex_attention)(q, q, q), F.scaled_dot_product_attention(q, q, q))
