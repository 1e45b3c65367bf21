"""The names of arms that are trained with another seed."""

import re


def get_seeded_name(arm: str, seed_number: int) -> str:
    return arm if seed_number == 1 else f"{arm}_seed{seed_number}"


def has_seed_suffix(arm: str) -> bool:
    return bool(re.search(r"_seed\d+$", arm))
