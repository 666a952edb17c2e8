"""Each page's Python blocks run, in order, as one script. There is no way to skip one."""

import ast
import gzip
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

pytestmark = pytest.mark.backends("numpy")

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
FENCE = re.compile(
    r"(?ms)^[ >]*(?P<mark>`{3,}|~{3,})(?P<info>[^\n]*)\n(?P<code>.*?)^[ >]*(?P=mark)"
)
INFO = re.compile(r'(?P<language>python|sh|toml|text|)(?: title="(?P<file>[\w./]+)")?')


class CodeBlock(NamedTuple):
    line: int
    language: str
    file: str | None
    code: str


def parse_code_blocks(text):
    for fence in FENCE.finditer(text):
        line, code = text.count("\n", 0, fence.start("code")), textwrap.dedent(fence["code"])
        info = INFO.fullmatch(fence["info"])
        assert info, (
            f"line {line}: language must be python, sh, toml or text, got {fence['info']!r}"
        )
        is_output = info["language"] in ("", "text")
        assert not (is_output and is_python_code(code)), (
            f"line {line}: the block contains Python code; tag it as python"
        )
        yield CodeBlock(line, info["language"], info["file"], code)


def is_python_code(code):
    try:
        nodes = ast.walk(ast.parse(code))
    except SyntaxError:
        return False
    return any(isinstance(x, ast.Call | ast.Assign | ast.Import | ast.ImportFrom) for x in nodes)


def build_script(blocks):
    """Concatenate the executable blocks, preserving their line numbers in the page."""
    script = ""
    for block in blocks:
        if block.language == "python" and not block.file:
            script += "\n" * (block.line - script.count("\n")) + block.code
    return script


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    """Return a directory of synthetic archives with the real datasets' names and layouts."""
    directory, rng = tmp_path_factory.mktemp("archives"), np.random.default_rng(0)
    for split in ("train", "test"):
        for label, sentiment_words in [("neg", ["dull", "awful"]), ("pos", ["fine", "great"])]:
            (reviews := directory / "aclImdb" / split / label).mkdir(parents=True)
            for index in range(60):
                # Enough different words to fill a vocabulary of 10,000.
                words = [
                    rng.choice(sentiment_words),
                    *(f"w{n}" for n in rng.integers(10**6, size=90)),
                ]
                (reviews / f"{index}_5.txt").write_text(" ".join(words))
    shutil.make_archive(directory / "aclImdb_v1", "gztar", directory, "aclImdb")
    for split in ("train", "t10k"):
        for name, high, shape in [("images-idx3", 256, (60, 28, 28)), ("labels-idx1", 10, (60,))]:
            header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
            content = header + rng.integers(high, size=shape, dtype=np.uint8).tobytes()
            (directory / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    return directory


def run_page(text, directory, archives):
    blocks, site_packages = list(parse_code_blocks(text)), directory / "site-packages"
    files = {directory / block.file: block.code for block in blocks if block.file}
    for file, code in files.items():
        file.parent.mkdir(exist_ok=True)
        file.write_text(code, encoding="utf-8")
    for project in (file.parent for file in files if file.name == "pyproject.toml"):
        options = [
            "--no-index",
            "--no-build-isolation",
            "--no-cache-dir",
            "--target",
            site_packages,
        ]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, project], check=True)

    (directory / "page.py").write_text(script := build_script(blocks), encoding="utf-8")
    command = [
        sys.executable,
        "-Werror",
        Path(__file__).with_name("offline.py"),
        "page.py",
        archives,
    ]
    if "init_process_group" in script:
        search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        mpiexec = shutil.which("mpiexec", path=search_path)
        assert mpiexec, "this page runs on two ranks; install the `test` extra, which has MPI"
        command = [mpiexec, "-n", "2", *command]
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "backends", site_packages])),
        "ANYGRAD_BACKEND": "numpy",
        "MPLBACKEND": "agg",
        "OMP_NUM_THREADS": "1",
    }
    return subprocess.run(
        command,
        cwd=directory,
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run_without_error(page, tmp_path, archives):
    result = run_page(page.read_text(encoding="utf-8"), tmp_path, archives)
    assert result.returncode == 0, f"page.py has the line numbers of {page.name}\n{result.stderr}"


def test_failing_block_reports_its_line_and_uses_local_datasets(tmp_path, archives):
    text = """\
        ```python
        from anygrad.datasets import fashion_mnist, imdb
        ```

        - In a list:

            ~~~python
            raise ValueError(len(imdb().train), len(fashion_mnist().test))
            ~~~
    """
    result = run_page(textwrap.dedent(text), tmp_path, archives)
    assert '"page.py", line 8' in result.stderr and "ValueError: (120, 60)" in result.stderr


@pytest.mark.parametrize("info", ["", "text", "py", "pycon", "Python", "python skip"])
def test_python_block_with_wrong_language_tag_is_rejected(info):
    with pytest.raises(AssertionError, match="line 1"):
        list(parse_code_blocks(f"```{info}\nprint(1)\n```\n"))


def test_example_backend_is_under_50_lines():
    blocks = parse_code_blocks((ROOT / "docs" / "backends.md").read_text(encoding="utf-8"))
    assert 0 < sum(block.code.count("\n") for block in blocks if block.file) < 50
