"""Runs Bazel itself, in scratch copies of the repository."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

# This test's runfiles hold these files beside the sources.
GENERATED = ("__pycache__", "workspace", "*.pte", "*.ptd", "*.transfers.txt")
A_QUICK_TEST = "//backends/demo:unit_tests"
BZLMOD = "--enable_bzlmod"
WORKSPACE = "--noenable_bzlmod"
# The folders of the toolchain and of the Python packages.
ENVIRONMENTS = (Path(sys.base_prefix), Path(sys.prefix))


@contextmanager
def checkout(home, *flags):
    """Copies the repository for a user whose home is `home`. Yields its path and a function to run Bazel."""
    root, cache = home / "checkout", home / "cache"
    shutil.copytree(".", root, ignore=shutil.ignore_patterns(*GENERATED))
    cache.mkdir()
    # Installing takes minutes, so the environments are this run's, under the other user's paths.
    for folder in ENVIRONMENTS:
        (cache / folder.name).symlink_to(folder)
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "PTEKIT_CACHE": str(cache)}

    def bazel(command, *arguments, cwd=root, status=0):
        options = flags if command in ("build", "run", "test") else ()
        line = [root / "tools/bazel", command, *options, *arguments]
        result = subprocess.run(line, cwd=cwd, env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    try:
        yield root, bazel
    finally:
        bazel("clean", "--expunge")


def build_fixtures(root, bazel):
    """Returns the fixtures' contents, and for each generator whether it ran or came from the cache."""
    log = root / "executions.json"
    bazel("build", "//tests/fixtures", f"--execution_log_json_file={log}")
    spawns = json.loads("[" + log.read_text().replace("}{", "},{") + "]")
    files = (root / "bazel-bin/tests/fixtures").glob("*.pt[ed]")
    return {file.name: file.read_bytes() for file in files}, [spawn["runner"] for spawn in spawns]


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return f"--disk_cache={tmp_path_factory.mktemp('disk_cache')}"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, shared_cache):
    """Yields one checkout for all tests, since a new server takes long to analyse the environment."""
    with checkout(tmp_path_factory.mktemp("one"), shared_cache) as (root, bazel):
        yield root, bazel


@pytest.mark.extended
def test_another_user_takes_fixtures_and_test_results_from_the_cache(workspace, shared_cache, tmp_path):
    built_for_this_test = {file.name: file.read_bytes() for file in Path("tests/fixtures").glob("*.pt[ed]")}
    root, bazel = workspace
    # A new output base is what `bazel clean` leaves.
    fixtures, runners = build_fixtures(root, bazel)
    assert fixtures == built_for_this_test
    assert len(runners) == 5
    assert all(runner.endswith("sandbox") for runner in runners)
    assert "(cached)" not in bazel("test", A_QUICK_TEST).stdout
    with checkout(tmp_path, shared_cache) as (root, bazel):
        assert build_fixtures(root, bazel) == (fixtures, ["disk cache hit"] * 5)
        assert "(cached) PASSED" in bazel("test", A_QUICK_TEST).stdout


@pytest.mark.parametrize(("edited", "spared"), [("vulkan", "cuda"), ("cuda", "vulkan")])
def test_one_backends_tests_do_not_depend_on_another(workspace, edited, spared):
    def dependents(backend):
        # Start from the tests' libraries, since a test depends on coverage tools that are not installed.
        query = f"deps(labels(deps, tests(//backends/{backend}/...))) intersect //backends/{edited}:*"
        return workspace[1]("query", "--noimplicit_deps", query).stdout.split()

    assert dependents(edited)
    assert dependents(spared) == []


def test_a_missing_kernel_fails_the_build(workspace):
    errors = workspace[1]("build", "//tests/runtime/selective:too_few_kernels", status=1).stderr
    assert "no kernel serves:" in errors
    assert "et_copy::_h2d_copy.out with the key v1/6;0,1|6;0,1|6;0,1" in errors


@pytest.fixture
def example(workspace):
    """Yields an empty folder for the package //tests/example."""
    folder = workspace[0] / "tests/example"
    folder.mkdir()
    yield folder
    shutil.rmtree(folder)


def test_the_cpp_test_in_the_manual_passes(workspace, example):
    page = Path("docs/start-runtime-tests.md").read_text()
    for name, text in re.findall(r"^```\w+\n(?:#|//) (\S+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        (example / name).write_text(text)
    workspace[1]("test", "//tests/example:program_test")


WITH_FLAGS = """
load("//tools/build:fixtures.bzl", "pte_export")

pte_export(
    name = "int8",
    backend = "vulkan",
    data = ["calls.ptd"],
    flags = ["--quantize=int8", "--calibrate=$(location calls.ptd)"],
    model = "small_cnn.py:small_cnn",
)
"""


def test_the_export_rule_takes_any_flag_of_the_command(workspace, example):
    root, bazel = workspace
    shutil.copyfile("tests/fixtures/small_cnn.py", example / "small_cnn.py")
    shutil.copyfile("tests/fixtures/Vulkan.samples.ptd", example / "calls.ptd")
    (example / "BUILD.bazel").write_text(WITH_FLAGS)
    bazel("build", "//tests/example:int8")
    program = (root / "bazel-bin/tests/example/int8.pte").read_bytes()
    assert b'"scheme": "int8"' in program
    assert b'"is_calibrated": true' in program


def test_a_scaffolded_backend_works_with_no_other_edit(workspace, request):
    root, bazel = workspace
    bazel("run", "//:ptekit", "--", "new-backend", "my_npu")
    request.addfinalizer(lambda: shutil.rmtree(root / "backends/my_npu"))
    assert "my_npu: relu and sin" in bazel("run", "//:ptekit", "--", "backends").stdout

    folder = root / "my models"
    folder.mkdir()
    (folder / "m.py").write_text(
        "import torch\n\n\ndef relu():\n    return torch.nn.ReLU(), (torch.ones(3),)\n"
    )
    command = ("export", "m.py:relu", "--backend", "my_npu", "-o", "a b.pte")
    assert "partitions      1 (my_npu" in bazel("run", "//:ptekit", "--", *command, cwd=folder).stdout
    assert b"MyNpuBackend" in (folder / "a b.pte").read_bytes()

    shutil.rmtree(folder)
    conformance = "//backends/my_npu:conformance"
    bazel("test", conformance, "--test_filter=contract/answers.*")
    # The linter's own run of mypy covers the template.
    bazel("test", "--test_filter=not mypy", "--", "//backends/my_npu:all", f"-{conformance}", "//tools/lint")


@pytest.fixture(scope="module")
def in_dependent_repository(workspace):
    """Yields a function that runs Bazel in the example of a repository that depends on ptekit."""
    root, bazel = workspace
    run = partial(bazel, cwd=root / "examples/dependent_repository")
    yield run
    run("clean", "--expunge")


@pytest.mark.parametrize(
    ("way", "tests"),
    # Each test takes seconds to start Python or the compiler, so the two ways share them out.
    [
        (BZLMOD, ["//:delegate_test", "//:backend_test"]),
        pytest.param(
            WORKSPACE, ["//:conformance", "--test_filter=contract/answers.lower"], marks=pytest.mark.extended
        ),
    ],
)
def test_another_repository_holds_its_own_backend(in_dependent_repository, way, tests):
    flags = (way, "--config=offline")
    in_dependent_repository("build", *flags, "--nobuild", "//...", "@ptekit//tests/fixtures")
    in_dependent_repository("test", *flags, "--test_output=errors", *tests)


@pytest.mark.parametrize("way", [BZLMOD, WORKSPACE])
def test_no_remote_action_names_a_path_of_the_client(workspace, way):
    root, bazel = workspace
    actions = bazel("aquery", way, "--config=remote", "//...").stdout
    assert set(re.findall(r"Mnemonic: (\w+)", actions)) >= {"CppCompile", "ExportPte", "TestRunner"}
    # The last is the repository that describes the client's compiler.
    for of_the_client in (root.parent, *ENVIRONMENTS, "local_config_cc"):
        assert str(of_the_client) not in actions


def test_a_remote_test_inherits_no_path_of_the_client():
    """The actions that `aquery` prints leave out what a test inherits."""
    settings = Path(".bazelrc").read_text()
    inherited = set(re.findall(r"--test_env=(\w+)\s", settings))
    emptied = set(re.findall(r"--test_env=(\w+)=\s", settings))
    assert {name for name in inherited - emptied if not name.startswith("HF_")} == set()


@pytest.mark.parametrize(
    ("missing", "message"),
    [("g++", "g++ is missing: install"), ("micromamba", "or conda) is missing: install")],
)
def test_a_missing_prerequisite_gets_one_line(tmp_path, missing, message):
    for tool in {
        "bash",
        "cat",
        "cut",
        "dirname",
        "flock",
        "g++",
        "mkdir",
        "readlink",
        "rm",
        "sha256sum",
        "uname",
    } - {missing}:
        (tmp_path / tool).symlink_to(shutil.which(tool))
    environment = {"PATH": str(tmp_path), "PTEKIT_CACHE": str(tmp_path / "cache")}
    result = subprocess.run(["tools/bazel", "version"], env=environment, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert message in line


def test_a_relative_cache_folder_is_refused():
    environment = {"PATH": os.environ["PATH"], "PTEKIT_CACHE": "cache"}
    result = subprocess.run(["tools/install", "--dry-run"], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert "set PTEKIT_CACHE to an absolute path" in result.stderr
