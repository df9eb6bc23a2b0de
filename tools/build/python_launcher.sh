#!/bin/bash
# Starts a Python program or test. Unlike Bazel's own launcher, it needs no Python on the machine
# and holds no absolute path, which would tie every cached action to one user.
runfiles="$0.runfiles"
[[ -d "$runfiles" ]] || runfiles="${RUNFILES_DIR:-${0%.runfiles/*}.runfiles}"
RUNFILES_DIR="$(cd "$runfiles" && pwd)"
PYTHONPATH="$RUNFILES_DIR"
IFS=: read -ra imports <<<"%imports%"
for folder in "${imports[@]}"; do
  PYTHONPATH+=":$RUNFILES_DIR/$folder"
done
export RUNFILES_DIR PYTHONPATH PYTHONSAFEPATH=1
exec "$RUNFILES_DIR/%python_binary%" "$RUNFILES_DIR/%main%" "$@"
