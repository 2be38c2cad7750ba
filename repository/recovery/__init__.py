"""The one answer to "what can be recovered?". `model.recover` gives it, and every command asks there."""
