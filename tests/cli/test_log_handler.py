import logging

from sharpscape.cli.log_handler import configure_logging


def test_configure_logging_prints_each_record_once_on_stderr(capsys):
    configure_logging()
    configure_logging()
    logger = logging.getLogger("sharpscape.study")
    logger.debug("hidden")
    logger.info("[bold]%s", "label")
    logger.warning("3 clips are corrupt")
    assert capsys.readouterr() == ("", "[bold]label\nwarning: 3 clips are corrupt\n")
