"""Encrypted objects, each of which is one age file. docs/encryption.md says what stays readable."""
