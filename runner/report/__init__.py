"""Show results: the tables on the terminal, report.csv and report.html."""
