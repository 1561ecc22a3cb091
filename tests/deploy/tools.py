"""The programs that check deployment files. CI must have them; elsewhere a test skips."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def tool(*choices):
    """The first of these commands that works."""
    for words in map(str.split, choices):
        # `docker` is there even without its compose plug-in.
        if shutil.which(words[0]) and not (words[1:] and run(*words, "version").returncode):
            return words
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Install {choices[0]}.")


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def passes(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
