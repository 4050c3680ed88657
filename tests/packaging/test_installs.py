"""Installs the package with pip into new virtual environments, outside the checkout.

.ci/oldest_tensorflow installs it with uv, beside an older TensorFlow.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
import tensorflow as tf

from tf_embag._build import target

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


def test_a_git_url_brings_tensorflow_into_an_empty_environment(repository, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True, with_pip=True)
    python = tmp_path / "venv/bin/python"
    # This release and not the newest, since its object files are already compiled.
    (wanted,) = target.installed_tensorflow()
    install = ["-m", "pip", "install", "--no-compile", f"git+{repository.as_uri()}"]
    run(python, *install, cwd=tmp_path, TF_EMBAG_TENSORFLOW=wanted)
    run(python, "-m", "tf_embag", cwd=tmp_path)  # it needs no optional package
    run(python, "-m", "pip", "install", "--no-compile", "pyarrow", cwd=tmp_path)  # as in the README
    assert str(tmp_path) in run(python, AS_A_USER, "native", cwd=tmp_path)
    shutil.rmtree(tmp_path / "venv")  # it takes gigabytes, and pytest would keep it


def test_a_wheel_depends_on_the_tensorflow_that_it_was_built_beside(sdist, environment):
    environment.python("-m", "pip", "wheel", "--no-cache-dir", "--no-deps", sdist)
    (wheel,) = environment.folder.glob("*.whl")
    environment.python("-m", "pip", "install", wheel)

    (installed,) = metadata.distributions(path=[str(environment.site)])
    assert installed.name == "tf_embag"
    (pin,) = (line for line in installed.requires if "tensorflow" in line and "extra" not in line)
    name, version = pin.split("==")
    assert metadata.version(name) == version == tf.__version__
    assert (environment.site / "tf_embag/py.typed").exists()
    assert str(environment.site) in environment.python(AS_A_USER, "native")


def test_an_install_without_a_compiler_is_portable_until_it_is_rebuilt(sdist, environment):
    environment.python("-m", "pip", "install", "--no-cache-dir", sdist, CXX="no-such-compiler")
    added = metadata.distributions(path=[str(environment.site)])
    assert [distribution.name for distribution in added] == ["tf_embag"]
    environment.python(AS_A_USER, "portable", "is not built")

    environment.python("-m", "tf_embag", "rebuild")
    environment.python(AS_A_USER, "native")
