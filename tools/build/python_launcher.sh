#!/bin/bash
# Starts a py_binary or py_test. Unlike Bazel's own launcher, it needs no Python on the machine
# and holds no absolute path, which would tie every cached action to one user.
runfiles="$0.runfiles"
[[ -d "$runfiles" ]] || runfiles="${RUNFILES_DIR:-${0%.runfiles/*}.runfiles}"
RUNFILES_DIR="$(cd "$runfiles" && pwd)"
export RUNFILES_DIR PYTHONPATH="$RUNFILES_DIR" PYTHONSAFEPATH=1
exec "$RUNFILES_DIR/%python_binary%" "$RUNFILES_DIR/%main%" "$@"
