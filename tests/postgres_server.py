"""A PostgreSQL server of the tests' own, on loopback. The benchmarks use it too."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from ports import free_port

PASSWORD = "s3cret-pw"


def find_programs():
    """Debian keeps them off the PATH."""
    debian = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    found = shutil.which("initdb") or debian
    return found and Path(found).parent


class PostgresServer:
    def __init__(self, *settings):
        self._programs, self._settings = find_programs(), settings
        self._folder = Path(tempfile.mkdtemp(prefix="covey-postgres-"))
        self._names = itertools.count()
        # PostgreSQL refuses to run as root.
        self._as = {"user": "nobody", "cwd": self._folder} if os.geteuid() == 0 else {}
        (self._folder / "password").write_text(PASSWORD)
        if self._as:
            shutil.chown(self._folder, "nobody")
        self.port = free_port()
        command = [self._programs / "initdb", "-D", self._folder / "data", "-U", "covey", "-N"]
        command += ["-A", "password", "--pwfile", self._folder / "password", "-E", "UTF8"]
        subprocess.run([*command, "--no-locale"], check=True, capture_output=True, **self._as)
        self.start()

    def url(self, database="postgres"):
        return f"postgresql://covey:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def sql(self, statement, url=None):
        import psycopg

        with psycopg.connect(url or self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def empty_store(self):
        """The earlier one is gone. The URL differs, so this process takes it for another store."""
        self.sql("DROP SCHEMA IF EXISTS covey CASCADE")
        return f"{self.url()}?application_name=covey-{next(self._names)}"

    def start(self):
        import psycopg

        command = [self._programs / "postgres", "-D", self._folder / "data", "-p", str(self.port)]
        command += ["-h", "127.0.0.1", "-k", "", *(f"--{each}" for each in self._settings)]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._as)
        self.pid = self._process.pid
        while self._process.poll() is None:
            with contextlib.suppress(psycopg.OperationalError):
                return self.sql("SELECT 1")
            time.sleep(0.05)
        raise RuntimeError((self._folder / "log").read_text())

    def crash(self):
        """Stop at once, with no checkpoint, so that the next start recovers from the log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def close(self):
        self.crash()
        shutil.rmtree(self._folder)
