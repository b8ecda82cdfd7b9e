"""A tree gives the log-probabilities and gradients of the padded rows, at the cost of their real tokens."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from trl.trainer.utils import add_fused_lm_head

from ablate.trainers.lean_layers import has_lean_layers
from ablate.trainers.token_tree import Tree, tree_kernels
from ablate.trainers.tree_attention import Blocks
from tests.tiny_models import build_model

# Two groups with one opening. Some rows are equal, or begin alike, or are the beginning of another.
ROWS = [
    *(([5, 6, 7, 8, 9], answer) for answer in ([1, 2, 3, 4, 5, 6, 7], [1, 2, 9], [1, 2], [4], [1, 2, 9])),
    *(([5, 6, 3], answer) for answer in ([8, 8, 8, 8, 8, 8], [7, 1, 7, 1, 7])),
    ([9], [3, 4]),
]
LORA = {"r": 2, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}


def padded(rows):
    left, right = (max(map(len, side)) for side in zip(*rows, strict=True))
    ids = torch.tensor([[0] * (left - len(p)) + p + c + [0] * (right - len(c)) for p, c in rows])
    return ids, (ids > 0).long(), right


def figures(model, log_probs):
    weights = torch.randn(log_probs.shape, generator=torch.Generator().manual_seed(0))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return log_probs.detach(), torch.autograd.grad((log_probs * weights).sum(), trained)


def row_by_row(model, width):
    found = []
    for prompt, answer in ROWS:
        logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        own = logits.log_softmax(1)[range(len(answer)), answer]
        found.append(torch.nn.functional.pad(own, (0, width - len(answer))))
    return torch.stack(found)


@pytest.mark.parametrize(
    ("architecture", "lean", "lora"),
    [
        *((name, False, None) for name in ("llama", "gpt2", "falcon", "olmo2", "mixtral")),
        *((name, True, None) for name in ("llama", "mistral", "qwen2", "qwen3")),
        ("qwen2", True, LORA),
        ("qwen3", True, LORA | {"target_modules": ["v_proj"], "modules_to_save": ["input_layernorm"]}),
        ("llama", True, LORA | {"use_dora": True}),
        ("llama", True, LORA | {"use_rslora": True, "lora_bias": True}),
    ],
)
def test_a_tree_gives_the_figures_of_single_rows(architecture, lean, lora):
    model = build_model(architecture)
    for weight in model.parameters():  # norms begin as ones, and biases as zeros
        weight.data += 0.1 * torch.randn_like(weight)
    add_fused_lm_head(model)
    model = get_peft_model(model, LoraConfig(**lora)) if lora else model
    assert has_lean_layers(model) or not lean
    ids, mask, width = padded(ROWS)
    wanted = mask[:, -width:].clone()
    wanted[0, 2:4] = 0  # an environment's reply
    expected = figures(model, row_by_row(model, width) * wanted)
    for block in (3, 100):
        with tree_kernels(model, lean):
            found = figures(model, Tree.of(model, ids, mask, width, block).log_probs(model, wanted)[0])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(row_by_row(model, width) * wanted, expected[0])  # the model is as it was


def size_if_it_pays(model, prompts, lengths, lean=False):
    """Each prompt has a completion of each length, and those share nothing."""
    rows = [(prompt, [n + 1] * length) for prompt in prompts for n, length in enumerate(lengths)]
    tree = Tree.if_it_pays(model, *padded(rows), lean)
    return tree and tree.size


def test_a_tree_holds_no_padding_and_is_taken_where_it_pays():
    llama = build_model("llama")
    assert size_if_it_pays(llama, [[7] * 100, [8] * 100], [5] * 4) == 2 * (99 + 4 * 5)
    assert size_if_it_pays(llama, [[7] * 100 + [8], [7] * 100 + [9]], [5] * 4) == 99 + 2 * (1 + 4 * 5)
    assert size_if_it_pays(llama, [[7] * 10], [500, 100, 50, 200]) == 9 + 850
    assert size_if_it_pays(llama, [[7] * 10], [500] * 4) is None
    assert size_if_it_pays(llama, [[7] * 10], [500] * 4, lean=True) == 9 + 2000


def test_no_tree_has_masks_beyond_the_bound():
    llama, falcon = build_model("llama"), build_model("falcon")  # Falcon takes one mask over all nodes
    assert size_if_it_pays(falcon, [[7] * 16_000], [5] * 4) == 15_999 + 4 * 5
    assert size_if_it_pays(falcon, [[7] * 17_000], [5] * 4) is None
    assert size_if_it_pays(llama, [[7] * 17_000], [5] * 4) == 16_999 + 4 * 5
    assert size_if_it_pays(llama, [[7] * 22_000], [5] * 4) is None


def test_attention_costs_no_square_of_the_tree():
    rows, length, size = 50, 40, 16
    last_descendant = torch.arange(rows).repeat_interleave(length) * length + length - 1
    blocks = Blocks(last_descendant, last_descendant > 0, size, torch.device("cpu"))
    nodes = torch.randn(rows * length, 1, 8)
    with torch.profiler.profile(record_shapes=True) as seen:
        blocks.attend(nodes, nodes, nodes, None)
    calls = [event for event in seen.events() if event.name == "aten::scaled_dot_product_attention"]
    assert length <= max(call.input_shapes[1][2] for call in calls) < length + size
