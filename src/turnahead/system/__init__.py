"""The machine: GPUs, files, child processes and the terminal."""
