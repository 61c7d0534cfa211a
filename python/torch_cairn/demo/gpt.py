"""A small GPT over bytes, in plain PyTorch. Nothing in it knows about the device."""

import torch
from torch import Tensor, nn
from torch.nn import functional

BYTES = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = nn.Dropout(dropout)
        self.mix_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix_out = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.mix_in(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=self.dropout.p * self.training, is_causal=True
        )
        x = x + self.dropout(self.mix_out(mixed.transpose(1, 2).flatten(2)))
        out: Tensor = x + self.dropout(self.feed(x))
        return out


class GPT(nn.Module):
    def __init__(
        self, context: int, layers: int = 4, width: int = 128, heads: int = 4, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.context = context
        self.symbols = nn.Embedding(BYTES, width)
        self.positions = nn.Parameter(torch.randn(context, width) * 0.1)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.symbols.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(self.symbols(tokens) + self.positions[: tokens.shape[1]])
        return functional.linear(self.norm(x), self.symbols.weight)

    @torch.no_grad()
    def sample(self, start: bytes, length: int, temperature: float = 0.6) -> bytes:
        self.eval()
        tokens = torch.tensor([list(start)], device=self.positions.device)
        for _ in range(length):
            logits = self(tokens[:, -self.context :])[:, -1]
            tokens = torch.cat([tokens, (logits / temperature).softmax(-1).multinomial(1)], 1)
        return bytes(tokens[0].tolist())
