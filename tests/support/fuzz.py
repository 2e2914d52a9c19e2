"""`fuzz.py TARGET CORPUS [libFuzzer flags]`. Run it through tools/dev/fuzz.sh."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tfrecordfs"]):
    import fuzz_targets

target = fuzz_targets.TARGETS[sys.argv.pop(1)]
for number, seed in enumerate(fuzz_targets.SEEDS):
    (Path(sys.argv[1]) / f"seed-{number}").write_bytes(seed)
atheris.Setup(sys.argv, target)
atheris.Fuzz()
