"""Offers Bazel the two environments of tools/install, as `@toolchain` and `@python_env`."""

# Everything that tools/install reads, by its path in the repository.
_INSTALLER = {
    "requirements.lock": Label("//:requirements.lock"),
    "tools/conda_packages.py": Label("//tools:conda_packages.py"),
    "tools/install": Label("//tools:install"),
    "tools/toolchain.lock": Label("//tools:toolchain.lock"),
}

# The headers of the toolchain's C and C++ libraries, and the libraries with which an example decodes photos.
_HEADERS = ["gtest", "libexif", "nlohmann", "png.h", "pngconf.h", "pnglibconf.h", "turbojpeg.h"]
_IMAGE_CODECS = ["libexif.so.12", "libpng16.so.16", "libturbojpeg.so.0", "libz.so.1"]

def _install(ctx):
    """Installs the environments unless they are there, and returns their folders."""

    # A change to any of these makes Bazel ask again.
    for variable in ("HOME", "PTEKIT_CACHE", "XDG_CACHE_HOME"):
        ctx.getenv(variable)
    for file in _INSTALLER.values():
        ctx.watch(file)

    ctx.report_progress("Installing ptekit's environments (about 6 GB, once)")
    result = ctx.execute(["bash", ctx.path(_INSTALLER["tools/install"])], timeout = 3 * 3600)
    if result.return_code:
        fail(result.stderr)
    toolchain, python_env = [ctx.path(folder) for folder in result.stdout.splitlines()]
    for folder in (toolchain, python_env):
        ctx.watch(folder.get_child(".complete"))
    return struct(toolchain = toolchain, python_env = python_env)

def _toolchain_impl(ctx):
    prefix = _install(ctx).toolchain
    ctx.symlink(prefix.get_child("bin", "buildifier"), "buildifier")
    for name in _HEADERS:
        ctx.symlink(prefix.get_child("include", name), "include/" + name)
    for name in _IMAGE_CODECS:
        ctx.symlink(prefix.get_child("lib", name), "codecs/" + name)

    # conda-forge's GoogleTest needs a newer libstdc++ than some distributions have.
    for library in prefix.get_child("lib").readdir():
        if library.basename == "libstdc++.so.6" or (library.basename.startswith("libgtest") and ".so." in library.basename):
            ctx.symlink(library, "lib/" + library.basename)
    ctx.symlink(Label(":toolchain.BUILD"), "BUILD")

_toolchain = repository_rule(_toolchain_impl, doc = "The programs and libraries of tools/toolchain.lock.")

def _python_env_impl(ctx):
    folder = _install(ctx).python_env
    ctx.symlink(folder, "environment")
    for part in ("include", "lib"):
        ctx.symlink(folder.get_child("lib", "python3.11", "site-packages", "executorch", part), part)
    for path, file in _INSTALLER.items():
        ctx.symlink(file, "installer/" + path)

    # This is a copy, since it looks for `environment` beside its real path.
    ctx.template("python", Label(":interpreter.sh"), executable = True)
    ctx.symlink(Label(":python_env.BUILD"), "BUILD")

_python_env = repository_rule(_python_env_impl, doc = "The packages of requirements.lock, and their interpreter.")

# buildifier: disable=unnamed-macro
def ptekit_environments():
    """Declares the two repositories. Call this in a WORKSPACE file."""
    _toolchain(name = "toolchain")
    _python_env(name = "python_env")

def _environments_impl(ctx):
    ptekit_environments()
    return ctx.extension_metadata(reproducible = True)

environments = module_extension(_environments_impl, doc = "Declares the two repositories, for Bzlmod.")
