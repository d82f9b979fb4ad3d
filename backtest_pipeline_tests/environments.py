"""Python environments for models with `python:`."""

import subprocess
import sysconfig
import venv
from pathlib import Path

_LIBRARY_PATTERNS = ("pandas", "pyarrow", "numpy", "numpy.libs", "dateutil", "six.py", "tzdata")


def create_linked_environment(directory, exclude=()):
    """Create a venv with links to this one's pandas and pyarrow. Returns its site-packages."""
    venv.create(directory, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(directory)}))
    for name in {*_LIBRARY_PATTERNS} - {*exclude}:
        if (library := Path(sysconfig.get_path("purelib"), name)).exists():
            (site_packages / name).symlink_to(library)
    return site_packages


def install_environment(directory, interpreter, *requirements):
    """Create a venv of `interpreter`, and download `requirements` into it."""
    subprocess.run([interpreter, "-m", "venv", directory], check=True)
    subprocess.run([directory / "bin" / "pip", "install", "--quiet", *requirements], check=True)
