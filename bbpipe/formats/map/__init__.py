"""A tar backup's map: where each frame and member lies, and a hash of each page. docs/formats.md specifies it."""
