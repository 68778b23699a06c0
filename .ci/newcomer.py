"""A copy of the checkout and an empty environment, as a new user has them."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_PATIENCE = 300  # seconds for one command
_NOT_SOURCE = shutil.ignore_patterns(
    ".git", ".venv", ".*_cache", ".hypothesis", "__pycache__", "build", "dist", "uv.lock"
)


class Failure(Exception):
    pass


class Newcomer:
    def __init__(self, home: Path) -> None:
        self.clone = shutil.copytree(ROOT, home / "clone", ignore=_NOT_SOURCE)
        self.log, environment = home / "log", self.clone / ".venv"
        # Of the tools beside this Python, only uv may be found.
        tools = Path(sys.executable).parent
        (home / "bin").mkdir()
        (home / "bin/uv").symlink_to(shutil.which("uv", path=tools) or sys.exit("this needs `pip install uv`"))
        others = [folder for folder in os.get_exec_path() if Path(folder) != tools]
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
            "PATH": os.pathsep.join([str(environment / "bin"), str(home / "bin"), *others]),
            "VIRTUAL_ENV": str(environment),
            "TILEWRIGHT_CACHE": str(home / "cache"),
            "OMP_NUM_THREADS": "1",
            "OUTER_PYTHON": sys.executable,
        }
        self.run('uv venv --python "$OUTER_PYTHON"')

    def run(self, command: str) -> str:
        """Gives what it prints."""
        process = self._start(command)
        try:
            process.wait(_PATIENCE)
        except subprocess.TimeoutExpired:
            self._stop(process)
        if process.returncode:
            raise Failure(f"`{command}` ended with status {process.returncode}:\n{self.log.read_text()}")
        return self.log.read_text()

    def serve(self, command: str, page: str) -> str:
        """Starts MkDocs on a free port, and gives one of its pages."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        server, deadline = self._start(f"{command} --dev-addr {address}"), time.monotonic() + _PATIENCE
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            while server.poll() is None and time.monotonic() < deadline:
                try:
                    return direct.open(f"http://{address}/{page}", timeout=_PATIENCE).read().decode()
                except urllib.error.HTTPError:
                    break
                except OSError:
                    time.sleep(0.2)
        finally:
            self._stop(server)
        raise Failure(f"`{command}` did not serve {page}:\n{self.log.read_text()}")

    def _start(self, command: str) -> subprocess.Popen:
        with self.log.open("w") as log:
            return subprocess.Popen(
                command, shell=True, cwd=self.clone, env=self.variables, stdout=log, stderr=log, process_group=0
            )

    @staticmethod
    def _stop(process: subprocess.Popen) -> None:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
