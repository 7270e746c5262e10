# A PyInstaller recipe for gpumon as one folder, which needs no Python to view runs.
# In a clone:  pip install . pyinstaller && pyinstaller packaging/gpumon.spec
# It bundles the gpumon that is installed, and writes dist/gpumon/gpumon.

import re
import sys
from importlib import metadata
from pathlib import Path

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

installed = metadata.distribution("gpumon")
package = Path(installed.locate_file("gpumon"))
if not (package / "resources").is_dir():
    raise SystemExit("The bundle is made from an installed gpumon. Run `pip install .`, with no -e.")

# Workers and probes read gpumon's source in the user's own Python, so every file goes on disk too.
files = [path.relative_to(package.parent) for path in package.rglob("*") if path.is_file()]
files = [path for path in files if path.suffix != ".pyc"]
# Commands and helper processes are imported by name, which no analysis finds.
modules = [
    ".".join(path.with_suffix("").parts).removesuffix(".__init__")
    for path in files
    if path.suffix == ".py" and "site" not in path.parts
]

analysis = Analysis(
    [str(package / "cli" / "frozen.py")],
    # Textual imports its drivers by name, and Rich its tables of character widths.
    hiddenimports=[*modules, "cloudpickle", *collect_submodules("textual"), *collect_submodules("rich")],
    datas=[
        *((str(package.parent / path), str(path.parent)) for path in files),
        *copy_metadata("nvidia-ml-py"),
        # A job under --tune loads this into its own Python.
        *collect_data_files("cloudpickle", include_py_files=True),
    ],
    # The first three belong to the user's Python, and amdsmi must be the one that matches ROCm.
    excludes=[
        *("torch", "triton", "tinygrad", "amdsmi"),
        *("IPython", "matplotlib", "pandas", "pytest", "scipy", "setuptools", "tkinter"),
    ],
)

if sys.platform == "linux":
    # These hooks would load Qt into the backend, and point a job's own Qt at the bundle's plugins.
    hooks = ("pyi_rth_pyside6", "pyi_rth_pyqtgraph", "pyi_rth_multiprocessing")
    analysis.scripts = [each for each in analysis.scripts if not each[0].startswith(hooks)]
    # A machine's drivers, fonts and theme need its own libraries. These are the ones it may lack.
    kept = "bz2 crypto expat ffi lzma mpdec python ssl xcb- xkbcommon".split()
    analysis.exclude_system_libraries([f"lib{name}*" for name in kept])

unused = re.compile(r"pyarrow.(include|src|tests|.*flight)|libarrow.*flight")
analysis.binaries = [each for each in analysis.binaries if not unused.match(each[0])]
analysis.datas = [each for each in analysis.datas if not unused.match(each[0])]

program = EXE(PYZ(analysis.pure), analysis.scripts, exclude_binaries=True, name="gpumon")
# One folder, never one file: a run outlives the window, whose unpacked files would go with it.
COLLECT(program, analysis.binaries, analysis.datas, name="gpumon")
