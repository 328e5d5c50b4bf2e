"""Moves one model between two hosts in several ways, which take turns."""
