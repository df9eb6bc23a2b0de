"""Prints the packages of a conda environment in the form of toolchain.lock."""

import json
import sys
from pathlib import Path


def main(prefix: str) -> None:
    records = [json.loads(path.read_text()) for path in Path(prefix, "conda-meta").glob("*.json")]
    for record in sorted(records, key=lambda record: str(record["name"])):
        print("{name}={version}={build} {sha256}".format(**record))


if __name__ == "__main__":
    main(sys.argv[1])
