"""Runs the tools as a user does. CMake passes the launcher and the folder of the programs."""

import os
import shlex
import shutil
import subprocess
import sys
import unittest
from fnmatch import fnmatchcase
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = os.environ["TEST_BIN"]
EMULATED = {"LD_LIBRARY_PATH": os.environ.get("TEST_EMULATED_PATH", "")}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def output(*command, **options):
    """What a command prints. It must succeed."""
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def commit_working_tree(origin):
    """Makes a git repository of the checkout's files as they are, committed or not."""
    for name in output("git", "-C", ROOT, "ls-files", "-co", "--exclude-standard").splitlines():
        (origin / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_file():
            shutil.copy(ROOT / name, origin / name)
    git = ["git", "-C", origin, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in [["init", "-b", "main"], ["add", "."], ["commit", "-m", "Test"]]:
        output(*git, *step)
    return origin


def launcher(ranks):
    return [*shlex.split(os.environ["TEST_MPIRUN"]), str(ranks)]


def mpirun(ranks, program, *flags, env=None):
    return subprocess.run(
        [*launcher(ranks), os.path.join(BIN, program), *flags],
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def main():
    """As the other suites do, fails if nothing ran, or on a skip outside TEST_EXPECTED_SKIPS."""
    result = unittest.main(exit=False).result
    patterns = os.environ.get("TEST_EXPECTED_SKIPS", "*").split(":")
    for test, reason in result.skipped:
        if not any(fnmatchcase(text, p) for text in (test.id(), reason) for p in patterns):
            sys.exit(f"This suite does not expect {test.id()} to skip: {reason}")
    if result.testsRun == len(result.skipped):
        sys.exit("No test of this suite has run.")
    sys.exit(not result.wasSuccessful())
