"""Run `tiny` in a new directory, and check it against its expected results."""

import subprocess
import sys
import tempfile

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        command = ["repro", "reproduce", "--profile", "tiny", "--runtime", "native", "--out", directory, *sys.argv[1:]]
        sys.exit(subprocess.run([sys.executable, "-m", *command], check=False).returncode)
