import os
import pkgutil
import subprocess
import sys
import zipfile
from pathlib import Path

import stablegd

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_public_name_loads_and_no_subpackage_shadows_one():
    assert [getattr(stablegd, name).__name__ for name in stablegd.__all__] == stablegd.__all__
    assert not {m.name for m in pkgutil.iter_modules(stablegd.__path__)} & set(stablegd.__all__)


def test_the_command_line_starts_without_the_numerical_packages():
    loaded = python("-c", "import sys, stablegd.cli.main; print(*sys.modules)").split()
    assert "typer" in loaded
    assert not {"numpy", "numba", "pandas", "matplotlib", "sklearn", "torch"} & set(loaded)


def test_the_wheel_runs_the_analysis_elsewhere_without_pytorch(tmp_path):
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert (site / "stablegd" / "py.typed").exists()
    (site / "torch.py").write_text("raise ImportError('PyTorch is not installed')")
    place = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert python("-c", "import stablegd; print(stablegd.__file__)", **place).startswith(str(site))
    flags = ["--example", "diabetes", "--out", "out", "--width", "16", "--steps", "5"]
    python("-m", "stablegd", "analyse", *flags, **place)
    assert "progression" in (tmp_path / "out" / "report.html").read_text()
