"""Reports: `build.py` turns a study into its tables. A report only reads data, and runs no one's code."""
