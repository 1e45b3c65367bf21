"""DPO on TRL and PEFT."""
