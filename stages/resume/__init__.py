"""Carrying on in a directory that already holds some of the files. docs/resume.md gives the rules."""
