"""The notifier: it follows a run's event logs, and sends what is worth knowing. The URLs come on standard input."""

import json
import select
import time
from collections.abc import Sequence

from relight.record.events.follower import EventFollower
from relight.record.folder import RunFolder
from relight.report.report import Report
from relight.supervisor.notify import messages
from relight.supervisor.notify.rate_limit import RateLimit
from relight.supervisor.notify.services import check_urls, send
from relight.util.console import say_once
from relight.util.errors import RecordError
from relight.util.timeouts import WRITER_WAIT_OF_SUPERVISOR_S

_POLL_S = 1.0


class Notifier:
    """Sends a message for each warning, rollback and restart, within the rate limit, and one for the end."""

    def __init__(self, folder: RunFolder, since: float, urls: Sequence[str]) -> None:
        self._folder, self._urls = folder, urls
        self._events, self._limit = EventFollower(since), RateLimit()

    @property
    def _root(self) -> RunFolder:
        return self._folder.followed()

    def send_news(self) -> None:
        news = self._events.survived_in(self._root)
        for incident in self._limit.due(news, time.monotonic()):
            send(messages.of_incident(Report.of(self._root), incident), self._urls)

    def has_ended(self) -> bool:
        """Return whether the run is over. A trainer outlives a killed supervisor, and so may other ranks."""
        return not any(part.run_state.live for part in Report.of(self._root).parts)

    def send_end(self) -> None:
        for part in Report.of(self._root).parts:
            for writer in part.run_state.writers if part.status != "finished" else ():
                writer.wait(WRITER_WAIT_OF_SUPERVISOR_S)
        send(messages.of_end(Report.of(self._root)), self._urls)


def main() -> None:
    with open(0, "rb", buffering=0) as supervisor:
        folder, since, urls = json.loads(supervisor.readline())
        check_urls(urls)  # It imports Apprise now, so that the last message does not wait for that.
        notifier, is_supervised = Notifier(RunFolder.at(folder), since, urls), True
        while True:
            if select.select([supervisor] * is_supervised, [], [], _POLL_S)[0]:
                is_supervised = False  # It has closed the pipe, or has died.
            try:
                notifier.send_news()
                if not is_supervised and notifier.has_ended():
                    notifier.send_end()
                    return
            except RecordError as error:
                say_once(f"relight: no notification can be sent: {error}")
                if not is_supervised:
                    return
