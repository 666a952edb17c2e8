"""Run the code of overfitting.md on the IMDB archive, which prints its figures and draws its plots.

python docs/make_overfitting_images.py aclImdb_v1.tar.gz
"""

import argparse
import re
from contextlib import chdir
from functools import partial
from pathlib import Path
from unittest.mock import patch

import anygrad

GUIDE = Path(__file__).resolve().with_name("overfitting.md")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="aclImdb_v1.tar.gz or its directory")
    parser.add_argument("--output", type=Path, default=GUIDE.with_name("images"))
    args = parser.parse_args(argv)
    args.output.mkdir(parents=True, exist_ok=True)
    load_local_imdb = partial(anygrad.datasets.imdb, args.data.resolve())
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", GUIDE.read_text(encoding="utf-8"))
    names = {"__name__": "guide"}
    with patch.object(anygrad.datasets, "imdb", load_local_imdb), chdir(args.output):
        for number, block in enumerate(blocks, 1):
            exec(compile(block, f"{GUIDE.name}, block {number}", "exec"), names)


if __name__ == "__main__":
    main()
