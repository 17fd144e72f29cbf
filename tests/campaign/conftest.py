"""Ends a campaign with its counts."""

from collections import Counter

from campaign.checks import PROBLEMS
from campaign.plan import KINDS


def pytest_terminal_summary(terminalreporter):
    reports = [*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")]
    if not (episodes := [value for report in reports for name, value in report.user_properties if name == "episode"]):
        return
    kinds, setups, problems = Counter(dict.fromkeys(KINDS, 0)), Counter(), Counter(dict.fromkeys(PROBLEMS, 0))
    for episode in episodes:
        kinds.update(episode["struck"])
        setups[episode["setup"]] += sum(episode["struck"].values())
        problems.update(episode["problems"])
    terminalreporter.section(f"{kinds.total()} faults struck in {len(episodes)} runs")
    for title, counts in (("By kind", kinds), ("By set-up", dict(sorted(setups.items()))), ("Problems", problems)):
        terminalreporter.line(f"{title}: {', '.join(f'{name} {count}' for name, count in counts.items())}")
    terminalreporter.line(f"The next piece starts at SEED={1 + max(episode['seed'] for episode in episodes)}")
