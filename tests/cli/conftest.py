import sys

import pytest

from steptally.cli import main


@pytest.fixture
def cli(capsys, monkeypatch):
    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["steptally", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        printed = capsys.readouterr()
        assert ending.value.code == status, printed.err
        assert "\x1b[2J" not in printed.out + printed.err
        return printed

    return call
