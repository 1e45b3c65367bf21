"""The four workflows, and the definition of a run from which each is built."""
