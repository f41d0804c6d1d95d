"""Install mixnms outside the checkout, and take a new user's first steps.

Each new environment sees links to the installed dependencies that the package's own metadata asks
for, and nothing else, so that Torch is not installed again. Building fetches Hatchling.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]

needs_symlinks = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")


def run_command(*command, cwd, expect_failure=False):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    for name in "PYTHONPATH", "MIXNMS_DATA":
        variables.pop(name, None)
    process = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert (process.returncode != 0) == expect_failure, process.stdout + process.stderr
    return process.stdout + process.stderr


def collect_dependencies(distribution, extras, collected):
    """Add to `collected` the transitive dependencies of `distribution`, by name and extras."""
    for requirement in map(Requirement, distribution.requires or []):
        key, marker = (requirement.name, frozenset(requirement.extras)), requirement.marker
        needed = not marker or any(marker.evaluate({"extra": extra}) for extra in ["", *extras])
        if needed and key not in collected:
            collected[key] = metadata.distribution(requirement.name)
            collect_dependencies(collected[key], requirement.extras, collected)
    return collected


class Environment:
    def __init__(self, directory, source):
        self.directory, self.bin = directory, directory / "venv" / "bin"
        venv.create(directory / "venv", symlinks=True)
        self.packages = Path(
            sysconfig.get_path("purelib", "posix_prefix", {"base": directory / "venv"})
        )
        pip = sys.executable, "-m", "pip", "--python", self.bin / "python"
        run_command(*pip, "install", "--no-deps", source, cwd=directory)

    def link_dependencies(self, *extras):
        (mixnms,) = metadata.distributions(name="mixnms", path=[str(self.packages)])
        for distribution in collect_dependencies(mixnms, extras, {}).values():
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (self.packages / name).is_symlink():
                    (self.packages / name).symlink_to(distribution.locate_file(name))

    def run_program(self, program, *arguments, expect_failure=False):
        return run_command(
            self.bin / program, *arguments, cwd=self.directory, expect_failure=expect_failure
        )

    def check_readme_example(self):
        readme = (ROOT / "README.md").read_text(encoding="utf-8")
        example = re.search(r"^```python\n(.*?)^```", readme, re.M | re.S)[1]
        output = self.run_program(
            "python", "-c", f"{example}\nimport mixnms\nprint(mixnms.__file__)"
        )
        assert str(self.packages.resolve()) in output

    def check_demo(self):
        assert "NMS" in self.run_program("mixnms", "demo")
        assert (self.directory / "mixnms-demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def source(tmp_path):
    """The files that a build reads, as they are now, committed or not."""
    directory = tmp_path / "source"
    shutil.copytree(
        ROOT / "mixnms", directory / "mixnms", ignore=shutil.ignore_patterns("__pycache__")
    )
    for file in ROOT.iterdir():
        if file.is_file() and file.name != ".git":
            shutil.copy(file, directory)
    return directory


@pytest.mark.slow
@pytest.mark.registry
@needs_symlinks
def test_from_a_wheel_first_without_and_then_with_the_extra(source, tmp_path):
    run_command(
        sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source, cwd=tmp_path
    )
    (wheel,) = tmp_path.glob("*.whl")
    environment = Environment(tmp_path, wheel)
    assert (environment.packages / "mixnms" / "py.typed").exists()

    environment.link_dependencies()
    environment.check_readme_example()
    (message,) = environment.run_program("mixnms", "demo", expect_failure=True).splitlines()
    assert "mixnms[eval]" in message

    environment.link_dependencies("eval")
    environment.check_demo()


@pytest.mark.slow
@pytest.mark.registry
@needs_symlinks
def test_from_a_git_url(source, tmp_path):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]:
        run_command(*git, *arguments, cwd=source)
    environment = Environment(tmp_path, f"git+{source.as_uri()}")
    environment.link_dependencies("eval")
    environment.check_readme_example()
    environment.check_demo()


def read_constraints():
    """The pinned version of each package, for this Python version and platform."""
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    active = [pin for pin in pins if not pin.marker or pin.marker.evaluate()]
    return {pin.name: str(pin.specifier).removeprefix("==") for pin in active}


def test_the_constraints_pin_every_dependency_within_its_range():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = chain(project["dependencies"], *project["optional-dependencies"].values())
    versions = read_constraints()
    for requirement in map(Requirement, lines):
        name, marker = canonicalize_name(requirement.name), requirement.marker
        if name != "mixnms" and (not marker or marker.evaluate()):
            assert name in versions, "run .ci/lock"
            assert versions[name] in requirement.specifier, "run .ci/lock"
