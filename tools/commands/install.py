"""The commands `completion` and `service`, which print files for the user to install."""

import json
import sys
from argparse import Namespace
from importlib.resources import files

from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.options.usage import build_parser


def completion(args: Namespace, settings: Settings) -> None:
    import shtab

    print(shtab.complete(build_parser(), args.choice))


def service(args: Namespace, settings: Settings) -> None:
    """The unit, made to start this very installation."""
    unit = (files("tfrecordfs.tools") / "service" / "tfrecordfs@.service").read_text()
    python = json.dumps(sys.executable, ensure_ascii=False).replace("%", "%%")
    print(unit.replace("/usr/bin/env tfrecordfs", f"{python} -I -m tfrecordfs"), end="")
