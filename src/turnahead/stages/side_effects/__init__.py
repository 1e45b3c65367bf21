"""The stages that measure helpfulness and over-refusal."""
