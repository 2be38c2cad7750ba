"""A seeded generator of whole histories over real servers, and an oracle that judges each copy made on the way.

`server`, `archive` and `world` hold the servers, the place, and a model of what they contain. `steps` has all that
can happen to them. `oracle` and `recovery_oracle` say what bbpipe must and may do. `runner` plays a seed, and
`tools/history` runs many.

In some histories the servers have an archive_command, and only a copy that bbpipe has made or a standby that has caught
up ever takes over. There almost no refusal is excused. In the others the service archives now and then, clocks go
wrong, and servers go back in time behind bbpipe's back.

A second family has trouble in the store. `places` has its volume, S3 and Azure, and `keys` its encryption. `witness`
records what bbpipe acknowledges, `processes` what it leaves running, and `store_oracle` judges both.
"""
