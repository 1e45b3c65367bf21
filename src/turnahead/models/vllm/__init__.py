"""The vLLM servers that the kit starts: their command lines, placement and swapping."""
