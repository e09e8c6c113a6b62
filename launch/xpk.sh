#!/usr/bin/env bash
# Runs a hintrl command on a GKE cluster that XPK made; docs/tpu.md has its successor. IMAGE is from launch/Dockerfile.
# The current folder is added to it. Any flags before -- go to XPK, such as --zone, --project, --env-file or --dry-run.
#   launch/xpk.sh CLUSTER WORKLOAD v5litepod-16 IMAGE --zone=ZONE -- train --config=qwen2_5_3b --workdir=gs://...
set -euo pipefail
[ $# -ge 6 ] || { sed -n '2,4s/^# //p' "$0" >&2; exit 1; }
if [[ "$4" != */* ]]; then
  echo "error: XPK reads the image from a registry. Push $4, and name it as in gcr.io/PROJECT/$4." >&2
  exit 1
fi
# XPK would add, and push, all of the folder that has no .dockerignore to stop it.
staged="$(mktemp -d)"
trap 'rm -rf "$staged"' EXIT
tar -cf - --exclude='.env' --exclude='.env.*' --exclude='.venv*' --exclude=venv --exclude=.git --exclude=__pycache__ . |
  tar -xf - -C "$staged"
flags=(--cluster="$1" --workload="$2" --tpu-type="$3" --base-docker-image="$4" --script-dir="$staged")
shift 4
while [ "${1?give the hintrl command after --}" != -- ]; do flags+=("$1"); shift; done
shift
# XPK pastes the command into YAML and then into a shell, so the arguments travel encoded.
encoded="$(printf '%s\0' "$@" | base64 | tr -d '\n')"
# Its defaults, no restarts and 30 s of grace, would lose a spot job and cut its last save short.
xpk workload create --max-restarts=100 --termination-grace-period-seconds=300 "${flags[@]}" \
  --command="echo $encoded | base64 -d > /tmp/arguments && mapfile -d '' words < /tmp/arguments && exec hintrl \"\${words[@]}\""
