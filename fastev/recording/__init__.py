"""The training thread's half of logging: check, take what is needed, and queue the rest."""

from fastev.recording.recorder import Recorder

__all__ = ["Recorder"]
