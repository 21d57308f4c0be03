"""Holds the base class and the settings that the image methods share."""
