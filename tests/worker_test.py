"""How an action finds its Python on a remote worker, whose folders a mount namespace stands in for."""

import shutil
import subprocess
from pathlib import Path

import pytest

IN_A_NAMESPACE = ["unshare", "--map-root-user", "--mount"]
# The worker's /opt and /var/tmp are the folders `opt` and `tmp`, and its user is 0.
ON_THE_WORKER = "mount --bind opt /opt && mount --bind tmp /var/tmp && bash inputs/python"
INSTALLER = ("requirements.lock", "tools/install", "tools/toolchain.lock")


@pytest.fixture
def worker(tmp_path):
    """Returns the worker's folder, with an action's inputs and no environment."""
    if not shutil.which("unshare") or subprocess.run([*IN_A_NAMESPACE, "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    if not Path("/opt").is_dir():
        pytest.skip("there is no /opt to mount the worker's on")
    for folder in ("opt", "tmp", "inputs/installer/tools"):
        (tmp_path / folder).mkdir(parents=True)
    for file in INSTALLER:
        shutil.copyfile(file, tmp_path / "inputs/installer" / file)
    shutil.copyfile("tools/build/interpreter.sh", tmp_path / "inputs/python")
    return tmp_path


def pretend_to_install(worker, cache):
    """Makes the environments of the worker's locks, with a Python that prints its path and some variables."""
    command = ["bash", worker / "inputs/installer/tools/install", "--dry-run"]
    folders = subprocess.check_output(command, env={"PTEKIT_CACHE": str(worker / cache)}, text=True)
    for folder in map(Path, folders.splitlines()):
        (folder / "bin").mkdir(parents=True)
        (folder / ".complete").touch()
        (folder / "bin/python").write_text('#!/bin/bash\necho "$0" "${!VK_@}"\n')
        (folder / "bin/python").chmod(0o755)


def run_python(worker, **variables):
    command = [*IN_A_NAMESPACE, "bash", "-c", ON_THE_WORKER]
    environment = {"PATH": "/usr/bin:/bin", **variables}
    return subprocess.run(command, cwd=worker, env=environment, capture_output=True, text=True)


def test_the_images_environment_serves_until_a_lock_changes(worker):
    pretend_to_install(worker, "opt/ptekit")
    assert run_python(worker).stdout.startswith("/opt/ptekit/python-")
    (worker / "inputs/installer/requirements.lock").write_text("numpy==2.0.0\n")
    pretend_to_install(worker, "tmp/ptekit-0")
    assert run_python(worker).stdout.startswith("/var/tmp/ptekit-0/python-")


def test_a_cache_that_is_not_the_users_own_folder_is_refused(worker):
    pretend_to_install(worker, "opt/elsewhere")
    (worker / "tmp/ptekit-0").symlink_to("/opt/elsewhere")
    result = run_python(worker)
    assert (result.returncode, result.stdout) == (2, "")
    assert "/var/tmp/ptekit-0 is not its user's own folder" in result.stderr


def test_an_emptied_variable_is_unset(worker):
    pretend_to_install(worker, "opt/ptekit")
    result = run_python(worker, VK_LAYER_PATH="", VK_DRIVER_FILES="/opt/driver.json")
    assert result.stdout.split()[1:] == ["VK_DRIVER_FILES"]
