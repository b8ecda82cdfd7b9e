"""The bytes that a pass through a model takes besides its weights, counted from what transformers keeps."""

from dataclasses import dataclass

from ablate.planning.preflight.architecture import Architecture

FP32 = 4
_HEAD_TILE = (4096, 32768)  # the tokens and words whose logits TRL's fused head holds at once
_TILE_COPIES_ON_A_CPU = 8  # in fp32; on a GPU a kernel works within the tile
# What transformers' own delta rule keeps for its backward pass, in fp32 copies of a token's values: four of
# the queries and keys, seven of their products and solutions, two for the states, three for the decays.
_DELTA_RULE_COPIES = 16
_PREFILL_TOKENS = 4096  # as in `rollout/backends/prefill.py`, which needs torch


@dataclass(frozen=True)
class Passes:
    """A model, and how it computes."""

    model: Architecture
    number_bytes: int  # of a product: 2 in bf16 and fp16
    weight_bytes: int  # of a weight of the base, and so of what one layer hands to the next
    trains_base: bool
    checkpointing: bool = True
    has_delta_kernel: bool = True  # from flash-linear-attention
    is_eager: bool = False  # whether attention holds the scores of all pairs of tokens
    on_gpu: bool = True
    has_small_tiles: bool = False  # whether the output layer is ablate's own, and not TRL's

    def of_loss(self, tokens: int, length: int, labelled: int) -> int:
        """Return the peak of a forward and a backward pass over `tokens`, in rows of `length`.

        `labelled` of the tokens have a loss. Gradients count only while they are on their way.
        """
        shape, size = self.model.shape, self.number_bytes
        # Several rows are padded, so they need a mask. Attention keeps a copy of it in numbers.
        mask = tokens * length if tokens > length else 0
        scores = shape.heads * tokens * length if self.is_eager else 0
        attention = tokens * (self._kept_by_any_layer + self._kept_by_attention)
        attention += size * mask + (FP32 + size) * scores
        linear = tokens * (self._kept_by_any_layer + self._kept_by_delta_net)
        # An adapter on the experts is added to a copy of their weights.
        copies = self._casts if self.trains_base else size * self.model.expert_parameters
        held = mask + tokens * shape.width * self.weight_bytes * shape.layers
        recomputed = max(attention, linear) + copies // shape.layers
        if not self.checkpointing:
            layers = shape.attention_layers * attention + (shape.layers - shape.attention_layers) * linear
            held, recomputed = held + layers + copies, 0

        table = FP32 * shape.vocabulary * shape.width if self.trains_base else 0  # an embedding's gradient
        waiting = table if self.model.ties_embeddings else 0  # the head's part waits for the embedding's
        at_the_head = self._of_head(tokens, labelled) + max(table, self._casts if self.checkpointing else 0)
        # The softmax has a gradient on both sides, by when the copy of its result is freed.
        backward = max(tokens * self._of_backward, (2 * FP32 - size) * scores)
        in_a_layer = recomputed + backward + self._largest_gradient + waiting
        return max(held + max(at_the_head, in_a_layer), table + waiting)

    def of_generation(self, rows: int, length: int) -> int:
        """Return the peak of generating `rows` episodes of `length` without vLLM."""
        shape, size, net = self.model.shape, self.number_bytes, self.model.shape.delta_net
        cache = length * shape.attention_layers * shape.kv_width * size
        states = net.layers * net.state_bytes if net else 0
        logits = 4 * FP32 * shape.vocabulary  # the sampler's copies
        # Without a graph, about half of what a layer would keep is alive at once.
        of_a_token = (self._kept_by_any_layer + max(self._kept_by_attention, self._kept_by_delta_net)) // 2
        prefill = min(_PREFILL_TOKENS, length) * (of_a_token + (1 + size) * length)
        return rows * (cache + states + logits) + prefill + self._casts

    # What a layer keeps of one token for the backward pass.

    @property
    def _kept_by_any_layer(self) -> int:
        shape, size = self.model.shape, self.number_bytes
        norms = 2 * (FP32 + (self.weight_bytes if self.trains_base else 0))  # the input, and its quotient
        # Under autocast, each of the five layers after the norms casts their output for itself.
        inputs = (5 if size < FP32 else 2) * size
        routed = 3 * size * shape.experts_of_a_token  # to each expert, back, and weighted
        mlp = 4 * size * shape.mlp_width  # the gate, its SiLU, the other half, and their product
        return (norms + inputs + routed) * shape.width + mlp

    @property
    def _kept_by_attention(self) -> int:
        shape, size = self.model.shape, self.number_bytes
        gated = FP32 + 2 * size if shape.delta_net else 0  # a hybrid normalizes queries, and gates the output
        return (5 * size + gated) * shape.heads * shape.head_width  # query, key, value, and the output twice

    @property
    def _kept_by_delta_net(self) -> int:
        net, size = self.model.shape.delta_net, self.number_bytes
        if net is None:
            return 0
        convolution, gated_norm = 2 * size * net.channels, (3 * FP32 + 2 * size) * net.values
        by_kernel = size * (net.channels + net.values)
        rule = by_kernel if self.has_delta_kernel else _DELTA_RULE_COPIES * FP32 * net.values
        return convolution + rule + gated_norm

    # What is alive for a moment.

    @property
    def _of_backward(self) -> int:
        """A token's gradients in the MLP. PEFT also casts the input of an adapter to fp32."""
        shape, size = self.model.shape, self.number_bytes
        cast = FP32 if size < FP32 and not self.trains_base else 0
        return (2 * size + cast) * shape.mlp_width + FP32 * shape.width

    @property
    def _largest_gradient(self) -> int:
        """That of a matrix of the MLP, or of a layer's experts, before it is added to the step's."""
        shape = self.model.shape
        dense = shape.width * shape.mlp_width if self.trains_base else 0
        return self.weight_bytes * max(dense, self.model.expert_parameters // shape.layers)

    @property
    def _casts(self) -> int:
        """Autocast's 16-bit copies of trained weights, which it keeps until the forward pass ends."""
        is_cast = self.trains_base and self.number_bytes < self.weight_bytes
        return self.number_bytes * self.model.linear_parameters if is_cast else 0

    def _of_head(self, tokens: int, labelled: int) -> int:
        shape = self.model.shape
        if self.has_small_tiles:  # it holds each label's row and gradient, and next to no logits
            return FP32 * shape.width * (4 * tokens + 5 * labelled)
        tile = min(labelled, _HEAD_TILE[0]) * min(shape.vocabulary, _HEAD_TILE[1])
        of_a_logit = self.number_bytes + (0 if self.on_gpu else _TILE_COPIES_ON_A_CPU * FP32)
        return tile * of_a_logit + 4 * FP32 * tokens * shape.width  # with the last norm, and the gradient
