"""What a result depends on: the code, files and variables that the user's code was seen to use.

`watcher`, and the modules that it imports, also run inside every Python process that the user's code starts.
So they import only the standard library, as little of it as they can, and work from Python 3.9 on.
"""
