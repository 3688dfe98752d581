"""Builds environment.yml for ./run: with micromamba if it is there, else with Python and pip alone.

It runs on the machine's own Python, so it imports only the standard library at the top.
"""

from __future__ import annotations

import asyncio
import ctypes
import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / "environment.yml"
USE_THE_CPU = "To go without the GPU, put CONDA_OVERRIDE_CUDA='' in front of ./run."


def pip_install(python: str | Path, *arguments: str) -> None:
    subprocess.run([str(python), "-m", "pip", "install", "--quiet", *arguments], check=True)


def driver_cuda() -> str:
    """The newest CUDA that NVIDIA's driver runs, or "". CONDA_OVERRIDE_CUDA outranks the driver."""
    if "CONDA_OVERRIDE_CUDA" in os.environ:
        return os.environ["CONDA_OVERRIDE_CUDA"]
    try:
        driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return ""
    if driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version)):
        return ""
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def build_for(cuda: str) -> str:
    """Builds for CUDA 12 also run on newer drivers, and those for 13 have dropped the V100."""
    if not cuda:
        return "cpu"
    if int(cuda.partition(".")[0]) < 12:
        sys.exit(
            f"This NVIDIA driver runs CUDA up to {cuda}, but PyTorch needs CUDA 12. Update it to "
            f"version 525 or later. {USE_THE_CPU}"
        )
    return "cuda12"


def with_build(environment: str, build: str) -> str:
    """The builds are named, because a solver that is left to choose may take the CPU's on a GPU."""

    def spec(match: re.Match[str]) -> str:
        # This spelling of a version and a build is the one that both solvers take.
        return f"- {match[1]} {match[2] + '.' if match[2] else ''}* {build}*"

    return re.sub(r"- (detectron2|pytorch|torchvision)(?:=(\S+))?(?=\s)", spec, environment)


def create(prefix: Path, build: str, environment: str) -> None:
    shutil.rmtree(prefix, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, ENVIRONMENT.name)
        file.write_text(with_build(environment, build))
        (create_with_micromamba if shutil.which("micromamba") else create_with_rattler)(
            prefix, file
        )


def create_with_micromamba(prefix: Path, file: Path) -> None:
    command = ["micromamba", "create", "--yes", "--quiet", "--override-channels"]
    command += ["--channel", "conda-forge", "--prefix", str(prefix), "--file", str(file)]
    subprocess.run(command, check=True)


def create_with_rattler(prefix: Path, file: Path) -> None:
    """py-rattler is a conda solver and installer that comes from PyPI."""
    with tempfile.TemporaryDirectory() as tools:
        pip_install(sys.executable, "--target", tools, "py-rattler", "pyyaml")
        sys.path.insert(0, tools)
        import rattler
        import yaml

        environment = yaml.safe_load(file.read_text())
        *conda_packages, from_pypi = environment["dependencies"]

        async def solve_and_install() -> None:
            machine = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
            records = await rattler.solve(
                environment["channels"], conda_packages, virtual_packages=machine
            )
            await rattler.install(records, prefix, show_progress=sys.stderr.isatty())

        asyncio.run(solve_and_install())
    pip_install(prefix / "bin/python", *from_pypi["pip"])


def main(prefix: Path, recipe: str) -> None:
    stamp = prefix / ".recipe"
    with ENVIRONMENT.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # A second ./run waits for the first.
        if stamp.exists() and stamp.read_text() == recipe:
            return
        build = build_for(driver_cuda())
        print(f"Building the environment in {prefix}. This happens once.", flush=True)
        os.environ.update(PIP_ROOT_USER_ACTION="ignore", PYTHONNOUSERSITE="1")
        try:
            create(prefix, build, ENVIRONMENT.read_text())
        except Exception:  # Each solver has errors of its own.
            if build != "cpu":
                print(f"The environment for CUDA could not be built. {USE_THE_CPU}")
            raise
        pip_install(prefix / "bin/python", "--no-build-isolation", "--editable", str(ROOT))
        # For an example. Its requirements would put a second OpenCV, with Qt, over ours.
        pip_install(prefix / "bin/python", "--no-deps", "trackers")
        stamp.write_text(recipe)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2])
    except subprocess.CalledProcessError as error:
        sys.exit(f"Set-up failed in `{' '.join(error.cmd)}`. Check the network, then run it again.")
