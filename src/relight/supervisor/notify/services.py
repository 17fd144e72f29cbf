"""Sending a message to the services that the user's URLs name, through Apprise. No error shows a URL."""

import re
import sys
from collections.abc import Sequence
from typing import Any

from relight.supervisor.notify.messages import Message
from relight.util.console import say_once
from relight.util.errors import CommandError


def check_urls(urls: Sequence[str]) -> None:
    """Raise CommandError if Apprise is missing, or cannot use one of the URLs."""
    for number, url in enumerate(urls, start=1):
        if not _apprise().Apprise(url):
            which = "the URL" if len(urls) == 1 else f"URL number {number}"
            raise CommandError(
                f"--notify: Apprise cannot use {which}{_hint_at(url)}. It takes forms such as "
                "slack://A/B/C, ntfys://HOST/TOPIC, mailtos://USER:PASSWORD@HOST, and jsons://HOST/PATH for a webhook."
            )


def send(message: Message, urls: Sequence[str]) -> None:
    """Send the message to all services at once, and say once if that fails."""
    apprise = _apprise()
    kind, text = apprise.NotifyType(message.kind), apprise.NotifyFormat.TEXT
    if not apprise.Apprise(list(urls)).notify(message.body, message.title, kind, text):
        say_once("relight: a notification could not be sent. To see why: apprise -vv -b test URL")


def _hint_at(url: str) -> str:
    scheme = re.match(r"[a-z0-9]{1,16}://", url)
    return f" that begins with {scheme[0]}" if scheme else ""


def _apprise() -> Any:
    try:
        import apprise
    except ImportError as error:
        raise CommandError(
            f"--notify needs Apprise in relight's own environment, {sys.prefix}. Run `pip install apprise` there; "
            "under uv, install relight again with `--with apprise`; under pipx, run `pipx inject relight apprise`."
        ) from error
    return apprise
