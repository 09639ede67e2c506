"""A pytest plugin that prints each outcome as it happens, so that a part which is cut short has told all it found."""

import faulthandler
import os
import signal
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--outcomes", type=Path, required=True, help="A file that gets a line for each test.")


def pytest_configure(config):
    config.pluginmanager.register(Reporter(config))
    faulthandler.register(signal.SIGUSR2, os.dup(2))  # The terminal: pytest does not capture at this moment.


class Reporter:
    def __init__(self, config):
        self.config = config

    def say(self, text):
        writer = self.config.get_terminal_writer()
        writer.line(text)
        writer.flush()

    def note(self, report):
        with self.config.getoption("--outcomes").open("a") as file:
            print(report.outcome, report.nodeid, file=file)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report):
        return report.outcome if report.when == "call" or not report.passed else "", "", ""  # No dots.

    def pytest_collectreport(self, report):
        if report.failed:
            self.note(report)
            self.say(f"failed {report.nodeid}\n{report.longreprtext}")

    def pytest_runtest_logreport(self, report):
        if report.passed and report.when != "call":
            return
        self.note(report)
        line = f"{report.outcome:<7} {report.duration:5.1f} s  {report.head_line}"
        if report.skipped:
            line += f" ({report.longrepr[2].removeprefix('Skipped: ')})"
        self.say(line + "".join(f" ({name} {value})" for name, value in report.user_properties))
        if report.failed:
            for title, text in report.sections:
                if title.startswith("Captured std"):
                    self.say(f"---- {title}\n{text.rstrip()}")
            self.say(f"---- The failure\n{report.longreprtext}\n")
