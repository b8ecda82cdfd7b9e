"""The output layer in one pass gives what a softmax over all logits does."""

import pytest
import torch

from ablate.trainers import head


def exactly(hidden, weight, bias, labels, scale):
    logits = scale * torch.nn.functional.linear(hidden, weight, bias)
    log_probs = logits.log_softmax(1)
    return log_probs[range(len(labels)), labels], -(log_probs.exp() * log_probs).sum(1)


@pytest.mark.parametrize("scale", [1.0, 0.3, 50.0])
@pytest.mark.parametrize(
    ("trained", "has_bias"), [(False, False), (False, True), (True, False), (True, True)]
)
def test_values_and_gradients(monkeypatch, trained, has_bias, scale):
    monkeypatch.setattr(head, "TILE", (4, 5))  # the last tile has a single word
    torch.manual_seed(0)
    given = [torch.randn(11, 6), torch.randn(16, 6), torch.randn(16) if has_bias else None]
    labels, weights = torch.tensor([0, 4, 5, 15, 15, 9, 10, 3, 3, 7, 14]), torch.randn(11)

    def figures(function, dtype):
        tensors = [None if tensor is None else tensor.to(dtype, copy=True) for tensor in given]
        leaves = [tensor.requires_grad_() for tensor in tensors[: 3 if trained else 1] if tensor is not None]
        log_probs, entropies = function(*tensors, labels, scale)
        gradients = torch.autograd.grad((log_probs * weights).sum(), leaves)
        return [tensor.detach().float() for tensor in (log_probs, entropies, *gradients)]

    found, expected = figures(head.head_log_probs, torch.float32), figures(exactly, torch.float64)
    torch.testing.assert_close(found, expected, atol=2e-5 * scale, rtol=1e-4)


def test_a_chance_near_one_keeps_its_digits():
    hidden = torch.tensor([[25.0]], requires_grad=True)
    log_probs, _ = head.head_log_probs(hidden, torch.tensor([[1.0], [0.0]]), None, torch.tensor([0]), 1.0)
    log_probs.backward()
    other = torch.e**-25
    assert (log_probs.item(), hidden.grad.item()) == pytest.approx((-other, other), rel=1e-4, abs=0)


def test_without_a_label_the_gradient_is_zero():
    hidden, weight = torch.randn(0, 4, requires_grad=True), torch.randn(9, 4, requires_grad=True)
    head.head_log_probs(hidden, weight, None, torch.zeros(0, dtype=torch.long), 1.0)[0].sum().backward()
    assert weight.grad.abs().sum() == 0
