"""What all importers share: it walks a source, names its runs, picks a metric and writes the study."""
