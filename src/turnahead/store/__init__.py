"""The run directory: checksummed records, the journal and the pins. It knows no stage."""
