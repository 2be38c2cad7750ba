"""The subcommands of `bbpipe`.

`jobs` defines those that only build a job and run it. `tools` defines the arguments of the others, each of which has a
module of its own name, with a `main(options)` that returns the exit code. They share `options`, `running`,
`flags`, `asking` and `output`.
"""
