"""Owns a generator's server in the engine environment, until its own standard input closes.

Usage: python -m reprise.engines.serving.host FOLDER
"""

import select
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path

from reprise.artifacts.errors import RepriseError
from reprise.artifacts.files.documents import Document
from reprise.engines.inference.backends import GENERATORS
from reprise.engines.inference.base import GeneratorSettings
from reprise.engines.inference.process import ServerProcess
from reprise.engines.system.access import take_key
from reprise.engines.system.processes import LOOPBACK

SETTINGS_FILE, STATUS_FILE = "settings.json", "status.json"


class HostSettings(Document):
    settings: GeneratorSettings


class HostStatus(Document):
    url: str = ""
    error: str = ""


def _report(server: ServerProcess, file: Path) -> None:
    try:
        HostStatus(url=server.wait_until_ready()).write(file)
    except Exception as error:
        HostStatus(error=str(error) if isinstance(error, RepriseError) else repr(error)).write(file)


def _host(folder: Path) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    settings = replace(HostSettings.read(folder / SETTINGS_FILE).settings, key=take_key())
    server = GENERATORS[settings.backend].server(settings, LOOPBACK)
    try:
        reporting = threading.Thread(target=_report, args=(server, folder / STATUS_FILE), daemon=True)
        reporting.start()
        # Nothing is ever written to the pipe, so it is readable only once its owner has closed it or died.
        while (reporting.is_alive() or server.process.find()) and not select.select([sys.stdin], [], [], 0.2)[0]:
            pass
    finally:
        server.stop()


if __name__ == "__main__":
    _host(Path(sys.argv[1]))
