import sys

import pytest
from models import tiny, tiny_tokenizer, token_lists, words

from headwalk.cli import main


@pytest.fixture
def headwalk(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds `model` and `texts.txt`, and gives its status, output and errors."""
    tiny("llama").save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "texts.txt").write_text("\n".join(map(words, token_lists(12, 14, 10))))
    monkeypatch.chdir(tmp_path)

    def run(command):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["headwalk", *command.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
