#!/bin/sh
# Sets gpumon up in this clone: the system packages that are missing, then .venv.
# Usage: ./install.sh [EXTRAS]   where EXTRAS is as for pip: `tune` by default, or `tune,test`.
set -eu
cd "$(dirname "$0")"
extras=${1-tune}

# Each line: what shows that it is there, then its package on Debian or Ubuntu, and on Fedora.
needs() {
  # Qt's wheel brings none of these.
  cat <<'END'
libEGL.so.1 libegl1 libglvnd-egl
libGL.so.1 libgl1 libglvnd-glx
libdbus-1.so.3 libdbus-1-3 dbus-libs
libfontconfig.so.1 libfontconfig1 fontconfig
libglib-2.0.so.0 libglib2.0-0 glib2
libxkbcommon.so.0 libxkbcommon0 libxkbcommon
libxkbcommon-x11.so.0 libxkbcommon-x11-0 libxkbcommon-x11
libX11.so.6 libx11-6 libX11
libX11-xcb.so.1 libx11-xcb1 libX11-xcb
libxcb-cursor.so.0 libxcb-cursor0 xcb-util-cursor
libxcb-icccm.so.4 libxcb-icccm4 xcb-util-wm
libxcb-keysyms.so.1 libxcb-keysyms1 xcb-util-keysyms
libxcb-randr.so.0 libxcb-randr0 libxcb
libxcb-shape.so.0 libxcb-shape0 libxcb
libxcb-sync.so.1 libxcb-sync1 libxcb
libxcb-xfixes.so.0 libxcb-xfixes0 libxcb
fonts fonts-dejavu-core dejavu-sans-fonts
ensurepip python3-venv python3-pip
END
  # Triton builds its launchers with a C compiler. The tests run Inductor and tinygrad on the CPU.
  case $extras in *tune*) printf '%s\n' "gcc gcc gcc" "Python.h python3-dev python3-devel" ;; esac
  case $extras in *test*) printf '%s\n' "g++ g++ gcc-c++" "clang clang clang" ;; esac
}

is_there() {
  case $1 in
    lib*.so.*) python3 -c "import ctypes; ctypes.CDLL('$1')" ;;
    fonts) [ -n "$(find /usr/share/fonts -name '*.[ot]tf' -print -quit)" ] ;;
    ensurepip) python3 -c "import ensurepip" ;;
    Python.h) [ -f "$(python3 -c "import sysconfig; print(sysconfig.get_path('include'))")/$1" ] ;;
    *) command -v "$1" ;;
  esac >/dev/null 2>&1
}

install() {
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  if command -v dnf >/dev/null; then
    $as_root dnf install -y "$@"
  else
    $as_root apt-get update -qq || true # one stale source should not stop the rest
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
  fi
}

missing=$(needs | while read -r sign debian fedora; do
  is_there "$sign" || { command -v dnf >/dev/null && echo "$fedora" || echo "$debian"; }
done | sort -u | xargs)
if [ -n "$missing" ]; then
  echo "Installing system packages: $missing"
  # shellcheck disable=SC2086
  install $missing ||
    echo "Those could not be installed. Going on: \`gpumon doctor\` will say what needs them." >&2
fi

python3 -m venv .venv
.venv/bin/pip install -e ".${extras:+[$extras]}"
