"""The release. Asking importlib.metadata would add 15 ms to every command."""

VERSION = "0.2.0"
