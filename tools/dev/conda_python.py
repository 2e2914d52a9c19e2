"""`conda_python.py VERSION FOLDER [PACKAGE...]` installs conda-forge's Python, without conda."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def main(version: str, folder: str, *more: str) -> None:
    packages = await solve(
        ["conda-forge"],
        [f"python {version}.*", "pip", *more],
        virtual_packages=VirtualPackage.detect(),
    )
    await install(packages, folder, show_progress=False)


asyncio.run(main(*sys.argv[1:]))
os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
