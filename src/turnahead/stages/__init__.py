"""One stage in each module. A stage receives a frozen config and input artifacts, and reads no other setting."""
