"""The back ends of `Chat`, the journal, and the servers that the kit starts."""
