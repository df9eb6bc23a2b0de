#!/bin/bash
# Runs the Python of the locked environment, on the client or on a remote worker.
#
# The environment's 6 GB are not inputs of an action. Its locks and their installer are, and none names a path.
# So a new lock reruns every action, while another user's cache folder reruns none.
set -euo pipefail

# Bazel cannot unset a variable, so --config=remote empties those that name the client's files.
for name in "${!PTEKIT_@}" "${!SSL_CERT_@}" "${!VK_@}"; do
  [[ -n "${!name}" ]] || unset "$name"
done

# On the client, this file links back into the repository that Bazel made, which links to the environment.
on_client="$(dirname "$(readlink -f "$0")")/environment"
[[ -d "$on_client" ]] && exec "$(readlink -f "$on_client")/bin/python" "$@"

# Prints the folder of the Python environment in a cache. An action's variables are not meant for installers.
install_in() {
  env -i PATH=/usr/local/bin:/usr/bin:/bin HOME="$1" PTEKIT_CACHE="$1" \
    bash "$(dirname "$0")/installer/tools/install" "${@:2}" | tail -n 1
}

in_image="$(install_in /opt/ptekit --dry-run)"
[[ -e "$in_image/.complete" ]] && exec "$in_image/bin/python" "$@"

cache="/var/tmp/ptekit-$UID"
mkdir -p -m 700 "$cache"
if [[ -L "$cache" || ! -O "$cache" ]]; then
  echo "ptekit: this worker has no $in_image, and $cache is not its user's own folder" >&2
  exit 2
fi
if ! installed="$(install_in "$cache")"; then
  echo "ptekit: this worker has no $in_image, and could not install it in $cache: see docs/bazel.md" >&2
  exit 2
fi
exec "$installed/bin/python" "$@"
