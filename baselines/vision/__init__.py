"""Holds the base class and the settings that the image methods share.

A test case is `[PIL image, text]`. Step 1 saves the image in test_cases/images/, under the start of its SHA-256. The
original's numbered files can be read too.
"""
