"""Starts the NVML helper and keeps its latest survey. Nothing here enters the driver."""

import importlib.util
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from supervise import log
from supervise.model.devices import Survey
from supervise.system.helpers import Helper, end_helper, start_helper

LIBRARY = "libnvidia-ml.so.1"
SYSTEM_FOLDERS = ("/usr/lib64", "/usr/lib", "/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu")
# Without `site`, the helper starts in a third of the time and runs nobody's sitecustomize.
BOOTSTRAP = "import sys; sys.path.append(sys.argv[1]); exec(open(sys.argv[2]).read())"


def has_driver_library(environ: Mapping[str, str]) -> bool:
    """Look where the loader would, without loading it."""
    folders = (*environ.get("LD_LIBRARY_PATH", "").split(":"), *SYSTEM_FOLDERS)
    if any(os.path.exists(os.path.join(folder, LIBRARY)) for folder in folders if folder):
        return True
    with log.suppress(OSError):
        return LIBRARY.encode() in Path("/etc/ld.so.cache").read_bytes()
    return False


def open_nvml(environ: Mapping[str, str]) -> "NvmlHelper | None":
    return NvmlHelper(environ) if has_driver_library(environ) else None


class NvmlHelper:
    """The GpuBackend for NVIDIA."""

    name = "NVML"

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.latest: Survey | None = None
        self._arrived = threading.Condition()
        self._process: Helper | None = None
        binding = importlib.util.find_spec("pynvml")
        if not binding or not binding.origin:
            self.latest = Survey(error="nvidia-ml-py is not installed")
            return
        folder = Path(binding.origin).parents[1 if binding.submodule_search_locations else 0]
        script = Path(__file__).with_name("nvml_helper.py")
        try:
            self._process = start_helper([sys.executable, "-I", "-S", "-c", BOOTSTRAP, folder, script], environ)
        except OSError as error:
            self.latest = Survey(error=f"its helper could not start: {error.strerror}")
            return
        assert self._process.stdin
        os.set_blocking(self._process.stdin.fileno(), False)
        threading.Thread(target=self._listen, args=(self._process,), daemon=True).start()

    def _listen(self, process: Helper) -> None:
        assert process.stdout
        decoder = msgspec.json.Decoder(Survey)
        with process.stdout:
            for line in process.stdout:
                with log.suppress(msgspec.DecodeError):  # the driver's library can print warnings
                    self._publish(decoder.decode(line))
        if not (self.latest and self.latest.error):
            self._publish(Survey(error="its helper died"))

    def _publish(self, survey: Survey) -> None:
        with self._arrived:
            self.latest = survey
            self._arrived.notify_all()

    def ask(self) -> float:
        now = time.monotonic()
        if self._process and self._process.stdin:
            with log.suppress(OSError):
                os.write(self._process.stdin.fileno(), b"?")
        return now

    def wait_for(self, enough: Callable[[Survey], bool], within: float) -> None:
        with self._arrived:
            self._arrived.wait_for(lambda: self.latest and (self.latest.error or enough(self.latest)), within)

    def close(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin:
            process.stdin.close()
            end_helper(process)
