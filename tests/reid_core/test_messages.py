import pytest

from reid_core import log, table_output
from reid_core.commands import run_command
from reid_core.errors import InputError, TrainingStopped

NAME = "a\nb\x1b[2J.jpg"
ESCAPED_NAME = r"a\nb\x1b[2J.jpg"


@pytest.mark.parametrize(("error_type", "status"), [(InputError, 2), (TrainingStopped, 1)])
def test_error_keeps_its_lines_and_escapes_control_characters(error_type, status, capsys):
    def raise_error():
        raise error_type(f"no {NAME}", "Try again.").add_prefix("Here, ")

    assert run_command(raise_error) == status
    assert capsys.readouterr().err == f"error: Here, no {ESCAPED_NAME}\nTry again.\n"


def test_logs_and_tables_escape_control_characters(capsys):
    log.warn(NAME)
    assert capsys.readouterr().err == f"{ESCAPED_NAME}\n"
    assert table_output.format_text_table([[NAME, 1]]) == f"{ESCAPED_NAME}  1"


def test_csv_formulas_are_escaped():
    assert (
        table_output.format_csv([["=1+1", " @a", "\tb", "-1", -0.5]])
        == "'=1+1,' @a,'\tb,-1,-0.5\r\n"
    )
