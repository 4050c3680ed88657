"""Installs the package with pip into new virtual environments, outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.native]

ROOT = Path(__file__).resolve().parents[2]
AS_A_USER = Path(__file__).with_name("as_a_user.py")


def run(*command, cwd, **variables):
    environment = dict(os.environ, **variables)
    environment.pop("PYTHONPATH", None)
    environment.setdefault("TF_EMBAG_OBJECTS", str(ROOT / "build/objects"))
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Environment:
    """Sees the packages of the running Python, except ours, so that nothing is downloaded again."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        (self.site,) = folder.glob("venv/lib/python*/site-packages")
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "tf_embag" not in entry.name:
                (borrowed / entry.name).symlink_to(entry)
        (self.site / "borrowed.pth").write_text(str(borrowed))

    def python(self, *arguments, **variables):
        return run(self.folder / "venv/bin/python", *arguments, cwd=self.folder, **variables)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's tracked files, as a repository of one commit."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Copy"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sdist(repository):
    run(sys.executable, "-P", "-m", "build", "--sdist", cwd=repository)
    return next(repository.glob("dist/*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist):
    run(
        sys.executable, "-m", "pip", "wheel", "--no-cache-dir", "--no-deps", sdist, cwd=sdist.parent
    )
    return next(sdist.parent.glob("*.whl"))


@pytest.fixture(scope="module")
def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "sdist", "git_url"])
def test_an_install_runs_the_readme_natively_and_replaces_nothing(source, environment, request):
    environment.python("-m", "pip", "install", "--no-cache-dir", request.getfixturevalue(source))

    added = [entry.name for entry in environment.site.glob("*.dist-info")]
    assert [name.split("-")[0] for name in added] == ["tf_embag"]
    assert (environment.site / "tf_embag/py.typed").exists()
    assert str(environment.site) in environment.python(AS_A_USER, "native")


def test_an_install_without_a_compiler_is_portable_until_it_is_rebuilt(sdist, environment):
    environment.python("-m", "pip", "install", "--no-cache-dir", sdist, CXX="no-such-compiler")
    environment.python(AS_A_USER, "portable", "is not built")

    environment.python("-m", "tf_embag", "rebuild")
    environment.python(AS_A_USER, "native")
