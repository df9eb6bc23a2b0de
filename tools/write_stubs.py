"""Writes stubs for the modules that Bazel 7 would download, and a bazelrc whose `--config=offline` uses them.

Bazel resolves every module that `@bazel_tools` depends on, but it and ptekit load only a few names from
them. Those forward to rules that Bazel 7 has built in.
"""

import re
import shlex
import shutil
import sys
from pathlib import Path


def forwards(*rules: str) -> str:
    return "".join(f"def {rule}(**kwargs):\n    native.{rule}(**kwargs)\n" for rule in rules)


CC_RULES = forwards("cc_binary", "cc_library", "cc_test", "cc_toolchain", "cc_toolchain_suite")
PYTHON_RULES = forwards("py_binary", "py_library", "py_runtime", "py_test")
STARLARK_FILES = {
    "bazel_skylib/bzl_library.bzl": "def bzl_library(**kwargs):\n    pass\n",
    "rules_cc/cc/defs.bzl": CC_RULES,
    # A file that defines PyInfo cannot see the built-in one, so another file renames that.
    "rules_python/python/built_in.bzl": "BuiltIn = PyInfo\n",
    "rules_python/python/defs.bzl": f'load(":built_in.bzl", "BuiltIn")\nPyInfo = BuiltIn\n{PYTHON_RULES}',
}
# Bazel ships the real `platforms`, without its module file.
HOST_PLATFORM = 'use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")\n'


def write_modules(install_base: Path, folder: Path) -> None:
    needed = (install_base / "embedded_tools/MODULE.bazel").read_text()
    for name in re.findall(r'bazel_dep\(name = "(\w+)"', needed):
        (folder / name).mkdir(parents=True)
        extensions = HOST_PLATFORM if name == "platforms" else ""
        (folder / name / "MODULE.bazel").write_text(f'module(name = "{name}")\n{extensions}')
    shutil.copytree(install_base / "platforms", folder / "platforms", dirs_exist_ok=True)

    for name, text in STARLARK_FILES.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.with_name("BUILD").touch()


def write_bazelrc(folder: Path) -> None:
    flags = ["--experimental_repository_disable_download", "--lockfile_mode=off"]
    for stub in sorted(folder.iterdir()):
        if (stub / "MODULE.bazel").exists():
            flags.append(f"--override_module={stub.name}={stub}")
        # These are for --noenable_bzlmod.
        if any(name.startswith(f"{stub.name}/") for name in STARLARK_FILES):
            (stub / "WORKSPACE").touch()
            flags.append(f"--override_repository={stub.name}={stub}")
    draft = folder / "draft"
    draft.write_text("".join(f"common:offline {shlex.quote(flag)}\n" for flag in flags))
    draft.rename(folder / "bazelrc")


def main(install_base: Path, folder: Path) -> None:
    # The bazelrc appears last. With it, a parallel run has finished; without it, an earlier one was cut off.
    if not (folder / "bazelrc").exists():
        shutil.rmtree(folder, ignore_errors=True)
        write_modules(install_base, folder)
        write_bazelrc(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).absolute())
