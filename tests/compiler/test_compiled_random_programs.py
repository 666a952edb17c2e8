import pytest
from compiler.random_programs import generate_program
from support import verify_compiled_graphs


@pytest.mark.parametrize("seed", range(40))
def test_compiled_random_program_matches_eager(seed, monkeypatch):
    verify_compiled_graphs(monkeypatch)
    generate_program(seed).assert_matches_eager()
