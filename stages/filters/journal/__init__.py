"""The filters that keep a target directory's journal, and that build on the files which it lists."""
