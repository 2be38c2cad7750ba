"""The formats that wrap or index a tar backup: compression, age, and bbpipe's own tables. None is PostgreSQL's."""
