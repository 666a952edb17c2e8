"""Train a small GPT on the characters of Shakespeare's plays, and print a generated sample."""

import argparse
import math
import time
from pathlib import Path

import anygrad
import anygrad.nn.functional as F
from anygrad import nn, optim
from anygrad.datasets.download import RemoteFile

SHAKESPEARE = RemoteFile(
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)
VALIDATION_FRACTION, VALIDATION_BATCH_COUNT, REPORT_COUNT = 0.1, 20, 10


class Block(nn.Module):
    """Causal self-attention, then a feed-forward network; each adds to the residual stream."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.output_projection = nn.Linear(width, width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.up_projection = nn.Linear(width, 4 * width)
        self.down_projection = nn.Linear(4 * width, width)

    def forward(self, x):
        projections = self.query_key_value(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (
            projection.unflatten(-1, (self.heads, -1)).transpose(1, 2) for projection in projections
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output_projection(attended.transpose(1, 2).flatten(2))
        return x + self.down_projection(
            F.gelu(self.up_projection(self.feed_forward_norm(x)), approximate="tanh")
        )


class GPT(nn.Module):
    """GPT-2's architecture, with the token embedding tied to the output projection."""

    def __init__(self, vocabulary_size, context, width, heads, blocks):
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(vocabulary_size, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(blocks)))
        self.final_norm = nn.LayerNorm(width)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens):
        """Return the next-token logits for `tokens`, a (batch, length) tensor."""
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return F.linear(self.final_norm(self.blocks(x)), self.tokens.weight)

    @anygrad.no_grad()
    def generate(self, prompt, token_count, temperature=0.8, top_k=40):
        """Return the token list `prompt`, followed by `token_count` sampled tokens."""
        tokens = anygrad.tensor([prompt], device=self.tokens.weight.device)
        for _ in range(token_count):
            logits = self(tokens[:, -self.context :])[:, -1]
            top_logits, top_indices = logits.topk(min(top_k, logits.shape[1]))
            sampled_index = anygrad.multinomial(F.softmax(top_logits / temperature, dim=1), 1)
            tokens = anygrad.cat([tokens, top_indices.gather(1, sampled_index)], dim=1)
        return tokens[0].tolist()


def compute_batch_loss(model, text, batch_size):
    """Return the loss on `batch_size` sequences of `text` at random offsets."""
    starts = anygrad.randint(len(text) - model.context, (batch_size, 1))
    sequences = text[starts + anygrad.arange(model.context + 1)]
    return F.cross_entropy(model(sequences[:, :-1]).flatten(0, 1), sequences[:, 1:].flatten())


def train_model(model, training, validation, args):
    groups = [{"params": model.weights()}, {"params": model.biases(), "weight_decay": 0.0}]
    optimizer = optim.AdamW(groups, lr=args.lr, betas=(0.9, 0.99), weight_decay=0.1)

    def compute_lr_factor(step):
        progress = (step + 1) / args.steps
        return min(progress / 0.05, 0.55 + 0.45 * math.cos(math.pi * progress))

    scheduler = optim.lr_scheduler.LambdaLR(optimizer, compute_lr_factor)

    @anygrad.compile(fullgraph=True)
    def train_step():
        optimizer.zero_grad()
        loss = compute_batch_loss(model, training, args.batch_size)
        loss.backward()
        optimizer.step()
        return loss

    start = time.perf_counter()
    for step_number in range(1, args.steps + 1):
        loss = train_step()
        scheduler.step()
        if step_number % math.ceil(args.steps / REPORT_COUNT) == 0 or step_number == args.steps:
            with anygrad.no_grad():
                total_loss = sum(
                    compute_batch_loss(model, validation, args.batch_size).item()
                    for _ in range(VALIDATION_BATCH_COUNT)
                )
            print(
                f"step {step_number}: training loss {loss.item():.3f}, validation loss "
                f"{total_loss / VALIDATION_BATCH_COUNT:.3f}; {time.perf_counter() - start:.0f} s"
            )


def parse_positive_int(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("--backend", help="numpy (the default) or cupy")
    add_argument("--data", type=Path, help="a UTF-8 text; by default tinyshakespeare is downloaded")
    sizes = {"steps": 2000, "batch-size": 12, "context": 64, "width": 128, "heads": 4, "blocks": 4}
    for name, default in sizes.items():
        add_argument(
            f"--{name}", type=parse_positive_int, default=default, help="default: %(default)s"
        )
    add_argument(
        "--lr", type=float, default=0.002, help="the peak learning rate; default: %(default)s"
    )
    add_argument(
        "--sample", type=parse_positive_int, default=400, help="number of characters to generate"
    )
    add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.width % args.heads:
        parser.error(f"--width {args.width} must be a multiple of --heads {args.heads}")
    if args.backend:
        anygrad.set_backend(args.backend)
    try:
        text = (args.data or SHAKESPEARE.fetch_file()).read_text(encoding="utf-8")
    except (OSError, ImportError, UnicodeError) as error:
        parser.error(f"cannot read --data: {error}")
    validation_size = int(len(text) * VALIDATION_FRACTION)
    if validation_size <= args.context:
        parser.error(
            f"--data is too short: its validation split has {validation_size} characters, "
            f"which must exceed --context {args.context}; use more text or a smaller --context"
        )

    vocabulary = sorted(set(text))
    token_ids = {character: token_id for token_id, character in enumerate(vocabulary)}
    tokens = anygrad.tensor([token_ids[character] for character in text])
    anygrad.manual_seed(args.seed)
    model = GPT(len(vocabulary), args.context, args.width, args.heads, args.blocks)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    print(f"{len(text):,} characters, {len(vocabulary)} distinct; {parameter_count:,} parameters")
    train_model(model, tokens[:-validation_size], tokens[-validation_size:], args)
    sample = model.generate([token_ids.get("\n", 0)], args.sample)
    print("".join(vocabulary[token_id] for token_id in sample))


if __name__ == "__main__":
    main()
