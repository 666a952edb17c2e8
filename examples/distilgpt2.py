"""Load the public distilgpt2 weights into the GPT of gpt.py, and continue a prompt.

Needs `pip install huggingface_hub tokenizers`, and for --check also transformers and torch.
"""

import argparse
import json
from pathlib import Path

from gpt import GPT, parse_positive_int

import anygrad

REPOSITORY, FILES = "distilbert/distilgpt2", ["config.json", "model.safetensors", "tokenizer.json"]
TOLERANCE = 1e-3
OUTER_NAMES = {"tokens": "wte", "positions": "wpe", "final_norm": "ln_f"}
BLOCK_NAMES = {
    "attention_norm": "ln_1",
    "query_key_value": "attn.c_attn",
    "output_projection": "attn.c_proj",
    "feed_forward_norm": "ln_2",
    "up_projection": "mlp.c_fc",
    "down_projection": "mlp.c_proj",
}


def load_gpt2(directory):
    config = json.loads((directory / "config.json").read_text(encoding="utf-8"))
    sizes = ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")
    model = GPT(*(config[name] for name in sizes))
    pretrained = anygrad.load(directory / "model.safetensors")

    def get_pretrained_tensor(key):
        *parent_path, layer, parameter_name = key.split(".")
        if not parent_path:
            return pretrained[f"transformer.{OUTER_NAMES[layer]}.{parameter_name}"]
        # GPT-2 stores its matrices as (in, out), and Linear as (out, in).
        return pretrained[
            f"transformer.h.{parent_path[1]}.{BLOCK_NAMES[layer]}.{parameter_name}"
        ].t()

    model.load_state_dict({key: get_pretrained_tensor(key) for key in model.state_dict()})
    return model.eval()


@anygrad.no_grad()
def compute_max_logit_error(model, directory, tokens):
    """Return the maximum absolute difference from the logits of transformers."""
    import torch
    from transformers import GPT2LMHeadModel

    expected = GPT2LMHeadModel.from_pretrained(directory)(torch.tensor([tokens])).logits
    return abs(model(anygrad.tensor([tokens])).numpy() - expected.detach().numpy()).max()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("--backend", help="numpy (the default) or cupy")
    add_argument(
        "--model", type=Path, help=f"a directory with {', '.join(FILES)}; by default downloaded"
    )
    add_argument("--prompt", default="The best way to learn a new language is")
    add_argument(
        "--sample", type=parse_positive_int, default=30, help="number of tokens to generate"
    )
    add_argument("--seed", type=int, default=0)
    add_argument(
        "--check", action="store_true", help="compare the logits with those of transformers"
    )
    args = parser.parse_args(argv)
    if not args.prompt:
        parser.error("--prompt must not be empty")
    if args.model and (missing := [name for name in FILES if not (args.model / name).is_file()]):
        parser.error(f"--model {args.model} is missing {', '.join(missing)}")
    if args.backend:
        anygrad.set_backend(args.backend)
    try:
        from huggingface_hub import snapshot_download
        from tokenizers import Tokenizer
    except ImportError as error:
        parser.error(f"{error}; run `pip install huggingface_hub tokenizers`")

    directory = args.model or Path(snapshot_download(REPOSITORY, allow_patterns=FILES))
    model, tokenizer = load_gpt2(directory), Tokenizer.from_file(str(directory / "tokenizer.json"))
    anygrad.manual_seed(args.seed)
    tokens = model.generate(tokenizer.encode(args.prompt).ids, args.sample)
    print(tokenizer.decode(tokens))
    if args.check:
        max_error = compute_max_logit_error(model, directory, tokens[-model.context :])
        print(f"The logits differ from those of transformers by at most {max_error:.1e}")
        if not max_error <= TOLERANCE:
            parser.exit(1, f"The logit error {max_error:.1e} exceeds the tolerance {TOLERANCE}.\n")


if __name__ == "__main__":
    main()
