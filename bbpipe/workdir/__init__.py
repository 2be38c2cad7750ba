"""What a target directory already holds, its journal, and the rules for keeping a file (see docs/resume.md)."""
