"""One module for each `source.type`, under that name. Each defines `KIND`, a `SourceKind`."""
