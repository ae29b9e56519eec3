"""Runs released NIXL agents in child processes, on hosts and hardware that a test makes."""
