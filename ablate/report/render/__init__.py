"""The report in each format. Names and model text stay text in all of them."""
