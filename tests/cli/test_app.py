import subprocess
import sys

import pytest
from typer.main import get_command

import mixnms
from mixnms.cli import app

COMMANDS = get_command(app).commands


def test_version(run_command):
    assert run_command("--version") == f"mixnms {mixnms.__version__}\n"


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_is_complete_within_80_columns(run_command, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    text = run_command(*name.split(), "--help")
    assert max(map(len, text.splitlines())) <= 80
    if name:
        options = [option for parameter in COMMANDS[name].params for option in parameter.opts]
        assert all(option in text for option in options if option.startswith("-"))
    else:
        assert all(
            command.help.split("\n")[0] in " ".join(text.split()) for command in COMMANDS.values()
        )


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_a_missing_package_names_its_extra():
    process = run_python(
        "import sys; sys.modules['typer'] = None; import mixnms.__main__ as m; m.main()"
    )
    assert process.returncode == 1
    assert process.stderr == "mixnms: this needs typer: pip install 'mixnms[eval]'\n"


def test_help_loads_no_evaluation_code():
    process = run_python("import sys, mixnms.cli; print('mixnms.evaluation' in sys.modules)")
    assert process.stdout == "False\n"
