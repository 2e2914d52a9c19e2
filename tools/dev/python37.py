"""Installs conda-forge's Python 3.7 in a folder, for TensorFlow 1.15."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def main(folder: str) -> None:
    packages = await solve(
        ["conda-forge"], ["python 3.7.*", "pip"], virtual_packages=VirtualPackage.detect()
    )
    await install(packages, folder, show_progress=False)


asyncio.run(main(sys.argv[1]))
os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
