"""Running the cases that mostly wait all at once, in a process beside the pytest session.

The session's own item for such a case only collects its trial.
"""

import json
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from conformance.cases.registry import all_cases, is_hold
from conformance.model.case import Case
from conformance.model.results import CaseResult
from conformance.runner.settings import Settings
from conformance.runner.trial import Trial

# The path is not passed in PYTHONPATH, which the adapters would inherit.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from conformance.runner.hold_process import main; main(sys.argv[2:])"
)


class HoldTrials:
    """The trials that have come in. With xdist, the controller passes each on to every worker."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._channels: list[Any] = []
        self._changed = threading.Condition()

    def pass_on_over(self, channel: Any) -> Any:
        with self._changed:
            self._channels.append(channel)
            for message in self._texts.items():
                channel.send(message)
        return channel

    def add(self, case_id: str, text: str) -> None:
        with self._changed:
            self._texts[case_id] = text
            for channel in self._channels:
                # That worker has finished.
                with suppress(OSError):
                    channel.send((case_id, text))
            self._changed.notify_all()

    def wait_for(self, case: Case) -> Trial:
        with self._changed:
            self._changed.wait_for(lambda: case.id in self._texts)
            return Trial.from_text(self._texts[case.id])


class Holder:
    """The session's end of that process, which stops when its input is closed."""

    def __init__(self, settings: Settings, trials: HoldTrials) -> None:
        self._settings = settings
        self._trials = trials
        self._running: tuple[subprocess.Popen[str], threading.Thread] | None = None

    def start(self, node_ids: list[str]) -> None:
        """Start the holds among these tests, unless they have started."""
        if self._running:
            return
        tests = "\n".join(node_ids)
        cases = {it.id: it for it in all_cases() if is_hold(it) and f"[{it.id}]" in tests}
        if not cases:
            return
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, json.dumps(sys.path), *cases],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="ascii",
            start_new_session=True,
        )
        assert process.stdin is not None
        print(self._settings.to_json(), file=process.stdin, flush=True)
        reader = threading.Thread(target=self._collect, args=[process, cases], daemon=True)
        self._running = process, reader
        reader.start()

    def stop(self) -> None:
        if self._running:
            process, reader = self._running
            assert process.stdin is not None
            process.stdin.close()
            reader.join()

    def _collect(self, process: "subprocess.Popen[str]", cases: dict[str, Case]) -> None:
        assert process.stdout is not None
        with process.stdout:
            for line in process.stdout:
                if line.endswith("\n"):
                    case_id, text = line.split()
                    del cases[case_id]
                    self._trials.add(case_id, text)
        message = f"the process that runs the holds ended with status {process.wait()}"
        for case in cases.values():
            self._trials.add(case.id, Trial(CaseResult(case, "error", message=message)).to_text())
