"""A seeded generator of whole histories over real servers, and an oracle that judges each copy made on the way.

`server` and `world` hold the servers, the backups, and a model of what they contain. `steps` has all that can
happen to them. `oracle` says what bbpipe must and may do. `runner` plays a seed, and `tools/history` runs many.
"""
