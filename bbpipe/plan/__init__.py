"""Turns a job into a graph of stages. Every choice is made here, once, before any stage is forked."""
