"""Turns results files into rates with intervals, and those into tables and a page."""
