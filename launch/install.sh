# Sourced by the other scripts: installs this checkout into .venv, with the extras in $1, unless that is done.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
venv="${HINTRL_VENV:-$root/.venv}"
stamp="$venv/.installed-${1:-base}"
if [ ! -e "$stamp" ] || [ "$root/setup.py" -nt "$stamp" ]; then
  echo "Installing hintrl into $venv" >&2
  [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
  "$venv/bin/pip" install --quiet --no-compile --editable "$root${1:+[$1]}" >&2
  touch "$stamp"
fi
export PATH="$venv/bin:$PATH"
