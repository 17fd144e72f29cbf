import json
import math
import struct
from pathlib import Path
from xml.etree import ElementTree

import pytest

from relight.incidents.incident import Incident
from relight.record.events.writer import EventWriter
from relight.record.folder import RunFolder
from relight.record.metrics import StepRow, StepWriter, latest_figures, read_steps
from relight.report.plot import memory_svg
from relight.util.errors import RecordError

MIB = 2**20


@pytest.fixture
def folder(tmp_path):
    return RunFolder.create(tmp_path / "run")


def write(folder, steps, /, rank=0, **figures):
    writer = StepWriter(folder, rank)
    for step in steps:
        writer.add(StepRow(step, **{name: figure(step) for name, figure in figures.items()}))
    writer.close()


def test_old_rows_are_merged_and_lose_neither_a_step_nor_a_spike(folder):
    write(folder, range(1, 40_001), loss=lambda step: step, device_peak=lambda step: 9 if step == 777 else 1)
    rows = read_steps(folder)
    assert (folder.path / "steps-0.bin").stat().st_size < MIB
    assert sum(row.steps for row in rows) == 40_000
    assert [row.step for row in rows[-1000:]] == list(range(39_001, 40_001))
    assert all(row.loss == pytest.approx(row.step - (row.steps - 1) / 2) for row in rows)
    assert [row.step - row.steps < 777 <= row.step for row in rows if row.device_peak == 9] == [True]


def test_the_size_does_not_depend_on_how_far_the_run_has_come(folder):
    write(folder, range(500, 10_000_001, 500), steps=lambda step: 500)
    assert (folder.path / "steps-0.bin").stat().st_size < MIB
    assert sum(row.steps for row in read_steps(folder)) == 10_000_000


def test_a_restart_replaces_the_steps_taken_again_and_a_torn_row(folder):
    write(folder, range(1, 51), loss=lambda step: 1)
    with (folder.path / "steps-0.bin").open("ab") as file:
        file.write(b"torn")
    assert len(read_steps(folder)) == 50
    write(folder, range(41, 46), loss=lambda step: 2)
    assert [row.loss for row in read_steps(folder)] == [1] * 40 + [2] * 5


def test_each_rank_has_its_latest_figures(folder):
    assert latest_figures(folder) == []
    write(folder, range(1, 101), step_s=lambda step: 0.25, host_process=lambda step: step * MIB + step % 2 * 50 * MIB)
    write(folder, range(1, 4), rank=10, device_allocated=lambda step: 7, host_workers=lambda step: 1)
    first, second = latest_figures(folder)
    assert (first.rank, first.step, first.steps_per_s, first.host_bytes) == (0, 100, 4, 100 * MIB)
    assert first.host_bytes_per_step == pytest.approx(MIB, rel=0.05)
    assert (first.device_bytes, first.loss) == (None, None)
    assert (second.rank, second.device_bytes, second.device_bytes_per_step) == (10, 7, None)


def test_added_columns_are_passed_over_and_a_later_format_is_refused(folder):
    path, row = folder.path / "steps-0.bin", struct.pack("<18d", 1, 1, *range(16))
    path.write_bytes(json.dumps({"format": 1, "columns": [*StepRow._fields, "new"]}).encode() + b"\n" + row)
    assert read_steps(folder) == [StepRow(1, 1, *range(15))]
    path.write_bytes(json.dumps({"format": 1, "columns": StepRow._fields[:14]}).encode() + b"\n" + row[: 14 * 8])
    assert read_steps(folder) == [StepRow(1, 1, *range(12))]  # as the first release wrote it
    path.write_bytes(b'{"format": 2, "columns": []}\n')
    with pytest.raises(RecordError, match="upgrade relight"):
        read_steps(folder)
    assert latest_figures(folder) == []


@pytest.mark.parametrize("content", [b"", b"\0" * 500, b"[]\n", b'{"format": 1, "columns": []}\n1234'])
def test_a_damaged_record_is_empty_and_starts_again(folder, content):
    (folder.path / "steps-0.bin").write_bytes(content)
    assert memory_svg(folder) is None
    write(folder, [7])
    assert [row.step for row in read_steps(folder)] == [7]


def test_format_1_is_still_read():
    rows = read_steps(RunFolder(Path(__file__).parents[1] / "fixtures" / "format-1-memory"))
    assert [(row.step, row.loss, row.host) for row in rows] == [(1, 0.5, 3 * MIB), (2, 0.25, 3 * MIB)]
    assert math.isnan(rows[0].device_peak)


def test_the_chart_shows_what_was_recorded_and_keeps_text_as_text(folder):
    write(folder, range(1, 3001), host_process=lambda step: step * MIB, host_limit=lambda step: 4096 * MIB)
    EventWriter(folder).incident(Incident(cause="<script>&", action="warned", step=100))
    texts = " ".join(ElementTree.fromstring(memory_svg(folder)).itertext())
    assert all(each in texts for each in ("Host memory, GiB", "limit", "<script>& at step 100", "3,000"))
    assert "Device" not in texts
    write(folder, [1], device_allocated=lambda step: 0)
    assert "Device memory, MiB" in memory_svg(folder)
