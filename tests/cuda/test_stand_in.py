"""The stand-in behaves as the other tests assume. All but the counts hold on a real card too."""

import pytest
import torch
from torch import nn

from support import cuda_host, devices
from support.cuda_host import Counter


def test_a_model_trains_as_on_the_cpu():
    def trained(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3))
        optimizer, ids = torch.optim.SGD(model.to(device).parameters(), 0.1, 0.9), torch.arange(9, device=device)
        for _ in range(3):
            nn.functional.cross_entropy(model(ids), ids % 3).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.cpu().state_dict()

    torch.testing.assert_close(trained("cuda"), trained("cpu"), rtol=1e-3, atol=1e-4)


def test_a_softmax_in_half_precision():
    scores = torch.tensor([[1.0, 1.0]], dtype=torch.float16, device="cuda", requires_grad=True)
    scores.log_softmax(1, dtype=torch.float32)[0, 0].backward()
    assert scores.grad.tolist() == [[0.5, -0.5]]


def test_streams_run_in_order_and_apart():
    side, value = torch.cuda.Stream(), torch.zeros(1, device="cuda").add_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        devices.hold_stream(1)
        value.add_(1)
    assert (value.item(), side.query()) == (1, False)
    torch.cuda.current_stream().wait_stream(side)
    assert value.item() == 2


def test_a_graph_runs_only_when_it_is_replayed():
    graph, value = torch.cuda.CUDAGraph(), torch.ones(1, device="cuda")
    with torch.cuda.graph(graph):
        doubled, noise = value.add_(1) * 2, torch.rand(4, device="cuda")
    assert value.item() == 1
    graph.replay()
    first_noise = noise.tolist()
    graph.replay()
    assert (value.item(), doubled.item()) == (3, 6)
    assert noise.tolist() != first_noise


@pytest.mark.stand_in
def test_it_counts_what_torchs_host_code_does():
    value = torch.ones(8, device="cuda")
    before = {counter: cuda_host.count(counter) for counter in Counter}
    (value + 1).sum().item()
    assert [cuda_host.count(counter) - before[counter] for counter in (Counter.LAUNCHES, Counter.SYNCS)] == [2, 1]
