"""`relight stage` against a bare parallel download with obstore, which checks nothing and cannot resume.

python benchmarks/stage.py s3://bucket/prefix    with the usual AWS variables
"""

import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from relight.s3.bucket import Bucket
from relight.s3.location import Location
from relight.s3.stage import stage

ROUNDS = 5
THREADS = 16


def bare(location, folder):
    bucket = Bucket(location)

    def download(wanted):
        (folder / wanted.key).parent.mkdir(parents=True, exist_ok=True)
        with (folder / wanted.key).open("wb") as file:
            file.writelines(bucket.read(wanted, 0, wanted.size))

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(download, bucket.list(location.prefix)))


def seconds(call, *arguments):
    started = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - started


def main():
    location, ratios = Location.parse(sys.argv[1]), {"first stage": [], "again, unchanged": []}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as scratch:
            bare_s = seconds(bare, location, Path(scratch, "bare"))
            shutil.rmtree(Path(scratch, "bare"))
            for measured in ratios.values():
                measured.append(seconds(stage, location, Path(scratch, "staged"), lambda _: None) / bare_s)
    for name, values in ratios.items():
        print(f"{name}: {statistics.median(values):.2f}x the bare download ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
