"""Config schemas, ids, errors and the reader of users' files. Imports nothing heavy."""
