"""The terminal view of one job, and the table of all."""

from collections.abc import Sequence

from relight.jobs.request import duration_text
from relight.jobs.status import JobStatus
from relight.record.metrics import RankMetrics
from relight.report.text import headline
from relight.report.trainings import command_text
from relight.util.files import display_path
from relight.util.format import counted, format_bytes, table

_MAX_WORKERS_SHOWN = 16


def status_text(status: JobStatus) -> str:
    spec, state, scheduler = status.job.spec, status.state, status.scheduler
    nodes, gpus = spec.request.nodes, spec.request.gpus
    facts = [spec.on, counted(nodes, "node")] if nodes > 1 else [spec.on]
    kind = f"{spec.request.gpu_type or ''} GPU".strip()
    facts.append(counted(gpus, kind) + " each" * (nodes > 1) if gpus else "no GPU")
    if status.is_active and scheduler.nodes:
        facts.append(f"on {scheduler.nodes}")
    if status.is_active and scheduler.time_left_s is not None:
        facts.append(f"{duration_text(scheduler.time_left_s)} left")
    if spec.pinned:
        facts.append("pinned code")
    if state.starts > 1:
        facts.append(counted(state.starts - 1, "requeue"))
    lines = [f"job {status.job.id}: {status.report.status} ({', '.join(facts)})"]
    lines += [f"  {line}" for line in (status.reason, *status.warnings, _mirror_line(status)) if line]
    paragraphs = ["\n".join(lines), _workers_table(status.workers)]
    run_state = status.report.run_state
    if status.is_latest and not (state.ended and run_state.live) and (run_state.program or run_state.incidents):
        paragraphs.append(command_text(status.report))
    return "\n\n".join([*filter(None, paragraphs), f"Log: {display_path(status.job.log)}"])


def jobs_table(statuses: Sequence[JobStatus]) -> str:
    rows = [["JOB", "STATUS", "STEP", "RATE", "MEMORY", "SAVED", "RUN", ""]]
    for status in statuses:
        report, is_running = status.report.lead, status.report.status == "running"
        fullest = max(status.workers, key=lambda worker: worker.host_bytes or 0, default=None) if is_running else None
        rows.append(
            [
                status.job.id,
                status.report.status,
                "-" if report.run_state.steps is None else str(report.run_state.steps),
                _rate(fullest) if fullest else "-",
                _against(fullest.host_bytes, fullest.host_limit_bytes) if fullest else "-",
                str(report.checkpoint.step) if report.checkpoint else "-",
                display_path(status.report.folder.path),
                status.reason or next(map(headline, report.run_state.stops), ""),
            ]
        )
    return "\n".join(table(rows, "<" * len(rows[0])))


def _mirror_line(status: JobStatus) -> str | None:
    url, step, problem = status.job.spec.mirror, status.state.mirrored_step, status.state.mirror_problem
    held = f"The mirror {url} has step {step}." if step is not None else ""
    return f"Mirroring fails: {problem}. {held}".strip() if problem else held


def _workers_table(workers: Sequence[RankMetrics]) -> str:
    if not workers:
        return ""
    has_devices = any(worker.device_bytes is not None for worker in workers)
    rows = [["RANK", "STEP", "RATE", "MEMORY", "GPU MEMORY" if has_devices else ""]]
    for worker in workers[:_MAX_WORKERS_SHOWN]:
        host = _against(worker.host_bytes, worker.host_limit_bytes)
        device = _against(worker.device_bytes, worker.device_limit_bytes) if has_devices else ""
        rows.append([str(worker.rank), str(worker.step), _rate(worker), host, device])
    more = len(workers) - _MAX_WORKERS_SHOWN
    return "\n".join(table(rows, "<" * len(rows[0])) + [f"... and {more} more: --json lists them all."] * (more > 0))


def _rate(worker: RankMetrics) -> str:
    if not worker.steps_per_s:
        return "-"
    return f"{worker.steps_per_s:.1f} steps/s" if worker.steps_per_s >= 1 else f"{1 / worker.steps_per_s:.1f} s/step"


def _against(used_bytes: int | None, limit_bytes: int | None) -> str:
    if used_bytes is None:
        return "-"
    return f"{format_bytes(used_bytes)} of {format_bytes(limit_bytes)}" if limit_bytes else format_bytes(used_bytes)
