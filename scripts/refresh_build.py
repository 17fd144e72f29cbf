"""Write one row of the table of Linux builds from a real wheel.

    pip download --no-deps torch==2.14.1
    python scripts/refresh_build.py --pypi-default torch-2.14.1-*.whl

A row that exists keeps its range of Pythons, widened to the wheel's own. A new row knows only the wheel's Python:
run the script on the wheels for the oldest and the newest.
"""

import csv
import datetime
import re
import tempfile
import zipfile
from pathlib import Path

import click
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from relight.diagnose.doctor.facts import Torch
from relight.diagnose.doctor.install import read_torch, with_compiled_architectures
from relight.diagnose.wheels.binary import LIBRARIES
from relight.diagnose.wheels.companions import companion_for
from relight.diagnose.wheels.tables import DATA, cuda_of_tag, dotted, numbers

# The manylinux1 tag of older wheels promises glibc 2.5, which they do not keep.
_OLDEST_GLIBC = (2, 17)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.argument("wheel", type=_FILE)
@click.option("--pypi-default", is_flag=True, help="The wheel came from PyPI.")
@click.option("--table", type=_FILE, default=DATA / "linux-builds.csv", help="The table to change.")
def main(wheel: Path, pypi_default: bool, table: Path) -> None:
    try:
        row = _row_of(wheel, _torch_in(wheel))
    except (zipfile.BadZipFile, InvalidWheelFilename) as error:
        raise click.UsageError(f"{wheel} is not a wheel: {error}") from error
    _store(row, pypi_default, table)
    click.echo(f"{row['version']} {row['variant']}: {row['sass']} {row['ptx']}".rstrip())
    if companion_for("torchvision", numbers(row["version"])) is None:
        click.echo(f"Add torch {row['version']} to companions.csv too.")


def _torch_in(wheel: Path) -> Torch:
    wanted = {"torch/version.py", *(f"torch/lib/{name}" for name in LIBRARIES)}
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as scratch:
        archive.extractall(scratch, wanted.intersection(archive.namelist()))
        folder = Path(scratch, "torch")
        return with_compiled_architectures(read_torch(folder), folder)


def _row_of(wheel: Path, torch: Torch) -> dict[str, str]:
    tags = parse_wheel_filename(wheel.name)[3]
    platforms = " ".join(tag.platform for tag in tags)
    if not (torch.architectures and re.search(r"linux\w*_x86_64", platforms)):
        raise click.UsageError(f"{wheel} is not a CUDA build of torch for Linux on x86-64")
    glibc = max([_OLDEST_GLIBC, *((2, int(minor)) for minor in re.findall(r"manylinux_2_(\d+)", platforms))])
    python = next(f"{tag.interpreter[2]}.{tag.interpreter[3:]}" for tag in tags)
    return {
        "version": dotted(torch.release),
        "variant": "cu" + "".join(map(str, torch.cuda)),
        "recommend": "true",
        "sass": " ".join(name for name in torch.architectures if name.startswith("sm")),
        "ptx": " ".join(name for name in torch.architectures if name.startswith("compute")),
        "python_min": python,
        "python_max": python,
        "glibc_min": dotted(glibc),
        "evidence": "binary",
        "date": datetime.date.today().isoformat(),
        "source": wheel.name,
        "note": "",
    }


def _store(row: dict[str, str], pypi_default: bool, table: Path) -> None:
    with open(table, encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    columns = list(rows[0])
    same_release = [other for other in rows if other["version"] == row["version"]]
    stored = next((other for other in same_release if other["variant"] == row["variant"]), None)
    if stored is None:
        stored = {**row, "is_pypi_default": "false"}
        rows.append(stored)
    pythons = sorted((stored["python_min"], stored["python_max"], row["python_min"]), key=numbers)
    stored.update(row, python_min=pythons[0], python_max=pythons[-1])
    if pypi_default:
        for other in same_release:
            other["is_pypi_default"] = "false"
        stored["is_pypi_default"] = "true"
    rows.sort(key=lambda other: (numbers(other["version"]), cuda_of_tag(other["variant"])))
    with open(table, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
