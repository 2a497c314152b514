"""Stamps each C library with the digest of its sources, so that an edit is never run as the old build."""

import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

build_stamp = runpy.run_path("src/ebmlab/accel/compiled.py")["build_stamp"]


class Stamped(build_ext):
    def build_extension(self, ext: Extension) -> None:
        package, stamp = Path("src", *ext.name.split(".")[:-1]), Path(self.build_temp, f"{ext.name}.c")
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.write_text(f'const char ebmlab_sources[] = "ebmlab:{build_stamp(package)}";\n')
        ext.sources = [*ext.sources, str(stamp)]
        super().build_extension(ext)
        ext.sources.pop()


setup(cmdclass={"build_ext": Stamped})
