# Sourced by the other scripts: installs this checkout into .venv, with the extras in $1, unless that is done.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
venv="${HINTRL_VENV:-$root/.venv}"
constraints="${HINTRL_CONSTRAINTS:-$root/launch/constraints.txt}"
stamp="$venv/.installed-${1:-base}"
if [ ! -e "$stamp" ] || [ "$root/setup.py" -nt "$stamp" ] || [ "$root/launch/constraints.txt" -nt "$stamp" ]; then
  echo "Installing hintrl into $venv" >&2
  [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
  pip=("$venv/bin/pip" install --quiet --no-compile)
  wanted=(--constraint "$constraints" --editable "$root${1:+[$1]}")
  # uv is much quicker, but does not read pip's settings. So pip picks torch's build, and takes over if uv fails.
  "${pip[@]}" uv $([ "${1:-}" != test ] || grep -o 'torch==[0-9.]*' "$root/setup.py") >&2
  "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" "${wanted[@]}" >&2 || "${pip[@]}" "${wanted[@]}" >&2
  touch "$stamp"
fi
export PATH="$venv/bin:$PATH"
