"""Mock GPUs and servers on a clock that skips the waits. Nothing here imports the kit, so any commit runs on it."""
