import logging
import sys
from types import SimpleNamespace

import pytest

from dataservice.command import main


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs it in this process, which spares the start-up."""
    logger = logging.getLogger("dataservice")
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["dataservice", *map(str, arguments)])
            patch.setattr(logger, "handlers", list(logger.handlers))
            patch.setattr(logger, "propagate", logger.propagate)
            try:
                status = main()
            except SystemExit as end:
                status = end.code
        out, err = capsys.readouterr()
        assert "Traceback" not in err
        assert (out + err).replace("\n", "").isprintable()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
