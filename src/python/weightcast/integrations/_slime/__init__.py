"""What the integrations of slime and of miles, which is a fork of it, have in common."""

from weightcast.integrations._slime._updater import Updater

__all__ = ["Updater"]
