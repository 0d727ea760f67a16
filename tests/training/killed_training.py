"""Trains into the folder given, and kills itself when the second checkpoint is half written."""

import os
import signal
import sys
from pathlib import Path

from tests.training.small_training import gated_net, shuffled, train

if __name__ == "__main__":
    folder, write_bytes = Path(sys.argv[1]), Path.write_bytes

    def write_half(path, content):
        if not any(folder.glob("[!.]*")):
            return write_bytes(path, content)
        write_bytes(path, content[: len(content) // 2])
        return os.kill(os.getpid(), signal.SIGKILL)

    Path.write_bytes = write_half
    train("joint", gated_net(), shuffled(), checkpoint=folder)
