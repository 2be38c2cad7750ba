"""The stages that store what comes through a ring, and that commit it."""
